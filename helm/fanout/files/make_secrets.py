"""Give Secrets a random value for each key that they lack. The argument is JSON: each Secret's keys, by its name."""

import json
import os
import secrets
import ssl
import sys
from base64 import b64encode
from http.client import HTTPSConnection
from pathlib import Path

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
# Argo CD prunes what has the release's instance label, or was once rendered, and is not rendered now.
METADATA = {
    "labels": {"app.kubernetes.io/name": "fanout"},
    "annotations": {
        "argocd.argoproj.io/sync-options": "Prune=false",
        "argocd.argoproj.io/compare-options": "IgnoreExtraneous",
    },
}


def request(method, path, body=None):
    server = HTTPSConnection(
        os.environ["KUBERNETES_SERVICE_HOST"],
        int(os.environ["KUBERNETES_SERVICE_PORT"]),
        context=ssl.create_default_context(cafile=ACCOUNT / "ca.crt"),
        timeout=30,
    )
    headers = {
        "Authorization": f"Bearer {(ACCOUNT / 'token').read_text()}",
        "Content-Type": "application/apply-patch+yaml",
    }
    server.request(method, f"/api/v1/namespaces/{(ACCOUNT / 'namespace').read_text()}/secrets/{path}", body, headers)
    answer = server.getresponse()
    if (method, answer.status) == ("GET", 404):
        return {}
    if answer.status >= 300:
        sys.exit(f"{method} {path}: {answer.status} {answer.read().decode()}")
    return json.load(answer)


for name, keys in json.loads(sys.argv[1]).items():
    held = request("GET", name).get("data", {})
    made = {key: b64encode(secrets.token_hex(20).encode()).decode() for key in keys if key not in held}
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": METADATA | {"name": name}, "data": held | made}
    # An apply, because a Role can confine that to named Secrets, which it cannot do for a plain create.
    request("PATCH", f"{name}?fieldManager=fanout&force=true", json.dumps(secret))
    sys.stdout.write(f"{name}: kept {sorted(held)}, made {sorted(made)}\n")

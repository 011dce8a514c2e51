"""Schemathesis against the OpenAPI document. FANOUT_TEST_EXAMPLES makes it run longer, and try the boundaries too."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from fanout_core import Item
from fanout_core.server import guesses
from fanout_core.supervisor.inline import inline_worker
from tests.watching.support import TOKEN, serving

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
# Random names would only ever be refused. The first task has ended for good, so its event stream ends.
CONFIG = """
[dictionaries.jobs]
values = ["scripted"]

[[operations]]
include-name = ["POST /tasks", "POST /tasks/upload"]
parameters = { "body.job" = { dictionary = "jobs" } }

[[operations]]
include-path-regex = "^/tasks/[{]id[}]/(add|redo)"
parameters = { "path.id" = "2" }

[[operations]]
include-name = "DELETE /tasks/{id}"
parameters = { "path.id" = "3" }

[[operations]]
include-path-regex = "^/tasks/[{]id[}]"
parameters = { "path.id" = "1" }

[[operations]]
include-path-regex = "^/(queues|limits)/"
parameters = { "path.name" = "work" }
"""


@pytest.mark.slow
def test_no_request_gets_a_500_or_an_undocumented_answer(app, job, tmp_path, monkeypatch):
    monkeypatch.setenv("FANOUT_API_TOKEN", TOKEN)
    monkeypatch.setattr(guesses, "DELAY", 0)  # It tries many tokens on /session.
    job.items(lambda params: [])
    app.limit("work", concurrency=2, rate="10/second")
    (tmp_path / "schemathesis.toml").write_text(CONFIG)
    task = job.submit([Item("plain", {"log": ["hello"]}), Item("odd", "\0\ud800")])
    to_edit, to_delete = job.submit([Item("", 1)]), job.submit([])
    with inline_worker(app):
        app.wait([task, to_edit, to_delete], 60)
    examples = os.environ.get("FANOUT_TEST_EXAMPLES")
    phases = "coverage,fuzzing" if examples else "fuzzing"
    with serving(app) as api:
        run = subprocess.run(
            [
                Path(sys.executable).with_name("schemathesis"),
                *("run", f"{api.base_url}/openapi.json", "--header", f"Authorization: Bearer {TOKEN}"),
                *("--checks", CHECKS, "--phases", phases, "--seed", "1", "--request-timeout", "60"),
                *("--max-examples", examples or "15", "--generation-database", "none"),
                *("--suppress-health-check", "all", "--no-color"),
            ],
            cwd=tmp_path,
            env=os.environ | {"NO_PROXY": "127.0.0.1"},
            capture_output=True,
            text=True,
        )
    print(run.stdout)
    assert run.returncode == 0, run.stderr
    assert len(list(app.tasks())) > 3, "no generated task was accepted"

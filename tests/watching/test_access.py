"""The token, the cookie, other sites, and the size of a body."""

import json
import re
import socket
import time
from contextlib import closing
from types import SimpleNamespace

import pytest

from fanout_core import Fanout, InvalidInput
from fanout_core.server import Server, guesses
from fanout_core.server.access import COOKIE, Token
from fanout_core.server.guard import BODY_LIMITS, SMALL_BODY
from tests.watching.support import BEARER, TOKEN, client_for, serving, start_server

NEW_TASK = {"job": "scripted", "items": []}


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """The seconds for which the server would have held each request back."""
    asked = []

    async def sleep(seconds):
        asked.append(seconds)

    monkeypatch.setattr(guesses, "asyncio", SimpleNamespace(sleep=sleep))
    return asked


@pytest.fixture
def locked(app, job, monkeypatch):
    """A client, with no credentials yet, of a server that has a token."""
    monkeypatch.setenv("FANOUT_API_TOKEN", f"{TOKEN}\n")
    with serving(app) as client:
        yield client


def test_metrics_need_the_token_through_a_proxy(locked):
    for proxied in ({"X-Forwarded-For": "192.0.2.1"}, {"Forwarded": "for=192.0.2.1"}):
        assert [locked.get("/metrics", headers=each).status_code for each in (proxied, proxied | BEARER)] == [401, 200]


def test_every_route_but_the_public_ones_needs_the_token(locked):
    paths = locked.get("/openapi.json", headers=BEARER).json()["paths"]
    open_to_all = {
        path
        for path, methods in (paths | {"/openapi.json": ["get"], "/nowhere": ["get"]}).items()
        for method in methods
        if locked.request(method, re.sub("{.*}", "1", path)).status_code != 401
    }
    assert open_to_all == {"/healthz", "/readyz", "/metrics", "/session"}
    assert {
        path for path, methods in paths.items() if not all("security" in m for m in methods.values())
    } == open_to_all

    for wrong in ("Bearer", f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}x", f"Basic {TOKEN}", TOKEN, b"Bearer \xff"):
        answer = locked.get("/tasks", headers={"Authorization": wrong})
        assert (answer.status_code, answer.headers["www-authenticate"]) == (401, "Bearer")
    assert locked.get("/tasks", params={"token": TOKEN, "access_token": TOKEN}).status_code == 401
    assert locked.get("/tasks", headers={"Authorization": f"bearer {TOKEN}"}).status_code == 200
    assert locked.get("/static/%2e%2e/access.py").status_code == 404


def test_the_cookie_works_on_every_replica_until_it_expires_or_the_token_changes(url, locked, monkeypatch):
    assert locked.get("/session").json() == {"token_required": True, "signed_in": False, "read_only": False}
    refused = locked.post("/session", json={"token": "guess"})
    assert (refused.status_code, "set-cookie" in refused.headers) == (401, False)

    header = locked.post("/session", json={"token": TOKEN}).headers["set-cookie"]
    assert "HttpOnly" in header and "SameSite=strict" in header and "Secure" not in header and TOKEN not in header
    assert locked.post("/tasks", json=NEW_TASK).status_code == 202
    cookie = locked.cookies[f"{COOKIE}_{locked.base_url.port}"]

    def status(client, value):
        return client.get("/tasks", headers={"Cookie": f"{COOKIE}_{client.base_url.port}={value}"}).status_code

    for token, expected in ((TOKEN, 200), ("another-token", 401)):
        monkeypatch.setenv("FANOUT_API_TOKEN", token)
        with closing(Fanout(url)) as other, serving(other) as replica:
            assert status(replica, cookie) == expected

    assert locked.delete("/session").json()["signed_in"] is False
    assert locked.get("/tasks").status_code == 401
    expires, signature = cookie.split(".")
    for value in (Token(TOKEN.encode()).session(int(time.time()) - 1), f"{int(expires) + 1}.{signature}", TOKEN, ""):
        assert status(locked, value) == 401
    assert locked.get("/tasks", headers={"Authorization": f"Bearer {cookie}"}).status_code == 401

    behind_tls = {"Origin": "https://fanout.example", "X-Forwarded-Host": "fanout.example"}
    assert "Secure" in locked.post("/session", json={"token": TOKEN}, headers=behind_tls).headers["set-cookie"]


def test_the_read_only_token_and_its_cookie_read_everything_and_change_nothing(url, app, job, monkeypatch):
    monkeypatch.setenv("FANOUT_READ_TOKEN", "only-to-read")
    for token in ("", "only-to-read"):
        monkeypatch.setenv("FANOUT_API_TOKEN", token)
        with pytest.raises(InvalidInput, match="needs a different FANOUT_API_TOKEN"):
            Server(Fanout(url), "127.0.0.1", 0, 10)
    monkeypatch.setenv("FANOUT_API_TOKEN", TOKEN)
    with serving(app) as api:
        paths = api.get("/openapi.json", headers=BEARER).json()["paths"]
        routes = [(method, path) for path in paths.keys() - {"/session"} for method in paths[path]]
        assert api.post("/session", json={"token": "only-to-read"}).json()["read_only"] is True
        for headers in ({}, {"Authorization": "Bearer only-to-read", "Cookie": ""}):
            assert api.get("/session", headers=headers).json()["read_only"] is True
            for method, path in routes:
                status = api.request(method, re.sub("{.*?}", "1", path), headers=headers).status_code
                reads = method == "get" or path == "/tasks/{id}/compare"
                assert status in ((200, 404, 422) if reads else (403,)), (method, path)
        assert api.post("/session", json={"token": TOKEN}).json()["read_only"] is False
        assert api.post("/tasks", json=NEW_TASK).status_code == 202


def test_an_address_that_guesses_waits_for_every_answer_and_is_never_locked_out(locked, waits):
    def status(token, address="192.0.2.1"):
        headers = {"Authorization": f"Bearer {token}", "X-Forwarded-For": address}
        return locked.get("/jobs", headers=headers).status_code

    assert ({status("an old token") for _ in range(10)}, status(TOKEN), waits) == ({401}, 200, [])
    guesser = {"X-Forwarded-For": "192.0.2.1"}
    locked.post("/session", json={"token": "second"}, headers=guesser)
    locked.get("/session", headers=guesser | {"Authorization": "Bearer third"})
    forged = f"{COOKIE}_{locked.base_url.port}={Token(b'fourth').session(2**33)}"
    locked.get("/session", headers=guesser | {"Cookie": forged})
    assert (status("fifth"), status(TOKEN, "192.0.2.2"), waits) == (401, 200, [])
    assert (status("sixth"), status(TOKEN), waits) == (401, 200, [1, 1])


@pytest.mark.parametrize("server_kind", ["api", "locked"])
def test_another_site_can_neither_read_nor_post(request, app, server_kind):
    client = request.getfixturevalue(server_kind)
    client.post("/session", json={"token": TOKEN}).raise_for_status()
    for headers in (
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Origin": "http://other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
    ):
        for answer in (
            client.get("/tasks", headers=headers),
            client.get("/metrics", headers=headers),
            client.options("/tasks", headers=headers | {"Access-Control-Request-Method": "POST"}),
            client.post("/tasks", json=NEW_TASK, headers=headers),
            client.post("/tasks/upload", data={"job": "scripted"}, files={"file": b"1\n"}, headers=headers),
        ):
            assert (answer.status_code, "access-control-allow-origin" in answer.headers) == (403, False), headers
    assert list(app.tasks()) == []

    for headers in ({"Sec-Fetch-Site": "same-origin"}, {"Origin": str(client.base_url)}):
        assert client.post("/tasks", json=NEW_TASK, headers=headers).status_code == 202
    linked = client.get("/", headers={"Sec-Fetch-Site": "cross-site"})
    assert (linked.status_code, linked.headers["x-content-type-options"]) == (200, "nosniff")
    assert re.match("default-src 'self';.*frame-ancestors 'none'", linked.headers["content-security-policy"])


def test_without_a_token_only_loopback_names_are_answered(api):
    for host in ("rebound.example:8000", "127.0.0.1.rebound.example", "localhost.rebound.example", ""):
        assert api.get("/tasks", headers={"Host": host, "Sec-Fetch-Site": "same-origin"}).status_code == 403
    for host in ("localhost", "LOCALHOST:8000", "127.0.0.1:8000", "[::1]:8000", "[::1]"):
        assert api.get("/tasks", headers={"Host": host}).status_code == 200


def test_with_a_token_any_name_is_answered(locked):
    assert locked.get("/tasks", headers=BEARER | {"Host": "fanout.example"}).status_code == 200


@pytest.mark.slow
def test_serve_refuses_what_cannot_work_and_logs_no_token(fleet):
    unguarded = fleet.start("serve", "--host", "0.0.0.0", "--port", 0)
    homeless = fleet.start("serve", "--port", 0, FANOUT_DATABASE_URL=None)
    server, url = start_server(fleet, FANOUT_API_TOKEN=TOKEN, FANOUT_LOG_LEVEL="debug")
    second = fleet.start("serve", "--port", url.rpartition(":")[2])
    with client_for(url) as client:
        answers = [
            client.post("/session", json={"token": TOKEN}),
            client.post("/session", json={"token": [TOKEN]}),
            client.post(f"/tasks/1/pause?token={TOKEN}", headers=BEARER),
        ]
    assert [(answer.status_code, TOKEN in answer.text) for answer in answers] == [(s, False) for s in (200, 422, 404)]
    second.wait()
    assert server.terminate() == 0
    assert len(server.logs("request")) == 3
    assert TOKEN not in server.stderr + server.stdout

    for command, cause in ((unguarded, "set FANOUT_API_TOKEN"), (homeless, "no database"), (second, "already in use")):
        assert command.wait() == 1
        [line] = command.stderr.splitlines()
        assert cause in line


@pytest.mark.parametrize("path", [*BODY_LIMITS, "/session"])
def test_a_declared_length_over_the_limit_is_refused_before_the_body_is_sent(api, path):
    length = BODY_LIMITS.get(path, SMALL_BODY) + 1
    with socket.create_connection(("127.0.0.1", api.base_url.port), timeout=30) as connection:
        connection.sendall(f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode())
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_a_chunked_body_is_cut_off_at_the_limit(app, api, monkeypatch):
    def post(path, body, kind):
        return api.post(path, content=iter([body[:100], body[100:]]), headers={"Content-Type": kind})

    limit = BODY_LIMITS["/tasks"]
    body = json.dumps(NEW_TASK).encode()
    refused = post("/tasks", body.ljust(limit + 1), "application/json")
    assert (refused.status_code, f"{limit:,} bytes" in refused.json()["detail"]) == (413, True)

    monkeypatch.setitem(BODY_LIMITS, "/tasks/upload", 1000)
    form = api.build_request("POST", "/", data={"job": "scripted"}, files={"file": b"1\n" * 500})
    assert post("/tasks/upload", form.read(), form.headers["content-type"]).status_code == 413
    assert list(app.tasks()) == []
    assert post("/tasks", body.ljust(limit), "application/json").status_code == 202

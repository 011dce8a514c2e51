"""Server-sent events."""

import socket
import subprocess
import threading
from contextlib import ExitStack, closing, contextmanager
from urllib.parse import urlsplit

import httpx
import psutil
import pytest

from fanout_core import Fanout, Item, Task
from fanout_core.store.task import events as event_store
from fanout_core.supervisor.inline import inline_worker
from tests.support.addresses import reserved_port
from tests.support.postgres import query
from tests.support.programs import require_program
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until
from tests.watching.support import add_logs, client_for, messages, read_until, serving, start_server, subscribed

NGINX = """
daemon off; master_process off; pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    gzip on; gzip_types *; gzip_proxied any; gzip_min_length 0;
    server {{
        listen 127.0.0.1:{port};
        location / {{ proxy_pass {upstream}; proxy_read_timeout {idle}s; }}
    }}
}}
"""
IDLE_SECONDS = 3
KEEPALIVE = 0.25


@contextmanager
def nginx(folder, upstream):
    program = require_program("nginx", "apt-get install nginx-light")
    with reserved_port() as port:
        (folder / "nginx.conf").write_text(NGINX.format(port=port, upstream=upstream, idle=IDLE_SECONDS))
        process = subprocess.Popen([program, "-p", folder, "-c", "nginx.conf", "-e", "stderr"])
        try:
            wait_until((folder / "nginx.pid").exists)
            with client_for(f"http://127.0.0.1:{port}") as client:
                yield client
        finally:
            process.kill()
            process.wait()


def test_no_text_breaks_an_event(app, job, api):
    chinese, awkward = "汉" * 3000, "\"quoted\" 'too' \\ \\n \n\nevent: done\r\ndata: {}\n\n \u2028 \x85 \x0b %s 😀"
    items = [{"log": [chinese, awkward, "nul \0 lone \ud800"]}, {"permanent": awkward + chinese}]
    job.on_finish(lambda task: {"\ud800": "\0" + awkward})
    task = job.submit([Item(awkward, items[0]), Item("second", items[1])])
    with subscribed(api, task.id) as events, inline_worker(app):
        seen = list(events)
    logged = [event for event in seen if event.data.get("key") == awkward]
    assert messages(logged) == ["汉" * 2333, awkward, "nul \\x00 lone \\ud800"]
    assert logged[2].data["fields"] == {"copy": "nul \0 lone \ud800"}
    assert [text.startswith(awkward + "汉") for text in messages(seen)].count(True) == 1
    assert [event.name for event in seen].count("done") == 1
    assert (seen[-1].data["succeeded"], seen[-1].data["result"]) == (1, {"\ud800": "\0" + awkward})


def test_work_elsewhere_is_seen_live_and_after_its_end(fleet):
    worker = fleet.worker(ready=False)
    server, url = start_server(fleet)
    worker.wait_for_log("worker_ready")
    items = [*({"data": n} for n in range(20)), {"data": {"permanent": "bad"}}, {"data": {"gate": "last"}}]
    with client_for(url) as api:
        task_id = api.post("/tasks", json={"job": "capped", "items": items}).json()["id"]
        with subscribed(api, task_id) as events:
            live = read_until(events, lambda event: event.data.get("succeeded") == 20)
            fleet.open("last")
            live += events
        with subscribed(api, task_id) as events:
            late = list(events)

        for seen in (live, late):
            assert (seen[0].name, seen[-1].name, messages(seen)) == ("progress", "done", ["bad"])
            assert seen[-1].data["result"] == {"state": "completed", "succeeded": 21}
            counts = [event.data["succeeded"] for event in seen if event.name != "log"]
            assert counts == sorted(counts)
        assert [event.name for event in late] == ["progress", "log", "done"]
        assert (late[0].data["state"], late[0].data["succeeded"]) == ("completed", 21)

        # Stopping ends a stream cleanly, without `done`, instead of waiting for its task.
        task_id = api.post("/tasks", json={"job": "capped", "items": [{"data": {"gate": "never"}}]}).json()["id"]
        with subscribed(api, task_id) as events:
            next(events)
            assert server.terminate() == 0
            assert "done" not in [event.name for event in events]
        assert [line for line in server.logs() if line["level"] != "info"] == []


@pytest.mark.slow
def test_resuming_through_nginx_repeats_nothing_and_hides_no_gap(url, app, job, tmp_path):
    task = job.submit([1])
    with serving(app, KEEPALIVE) as direct, nginx(tmp_path, direct.base_url) as api:
        assert api.get("/tasks").headers["content-encoding"] == "gzip"
        with subscribed(api, task.id, comments=True) as events:
            assert next(events).name == "progress"
            # The stream outlives nginx's patience on comments alone.
            assert {next(events).name for _ in range(int(IDLE_SECONDS / KEEPALIVE) + 2)} == {":"}
            add_logs(url, task.id, range(1, 301))
            first = read_until(events, lambda event: event.name == "log" and event.data["message"] == 150)

        add_logs(url, task.id, range(301, 401))
        with subscribed(api, task.id, first[-1].id) as events:
            second = read_until(events, lambda event: event.data.get("message") == 400)
        assert [event.name for event in second[:2]] == ["progress", "log"]
        assert messages(first + second) == list(range(1, 401))

        add_logs(url, task.id, range(401, 10_501))
        with subscribed(api, task.id, second[-1].id) as events:
            third = read_until(events, lambda event: event.data.get("message") == 10_500)
            task.cancel()
            assert list(events)[-1].name == "done"
        assert (third[0].name, third[1].name, third[1].data["missed"]) == ("progress", "reset", 100)
        assert messages(third) == list(range(501, 10_501))


@pytest.mark.slow
def test_a_subscriber_that_stops_reading_costs_nothing(fleet):
    server, url = start_server(fleet)
    lines, padding, step = 12_000, 7000, 500  # 84 MB, and more than a task keeps.
    with client_for(url) as api, closing(socket.socket()) as slow:
        task_id = api.post("/tasks", json={"job": "capped", "items": [{"data": 1}]}).json()["id"]
        slow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        slow.connect(("127.0.0.1", urlsplit(url).port))
        slow.sendall(f"GET /tasks/{task_id}/events HTTP/1.0\r\nHost: localhost\r\n\r\n".encode())
        assert slow.recv(12) == b"HTTP/1.1 200"

        memory = []
        with subscribed(api, task_id) as events:
            next(events)
            for start in range(0, lines, step):
                add_logs(fleet.url, task_id, range(start, start + step), padding)
                assert [next(events).data["message"] for _ in range(step)] == list(range(start, start + step))
                memory.append(psutil.Process(server.pid).memory_info().rss)
        assert max(memory) - memory[3] < 25_000_000

        slow.settimeout(60)
        with slow.makefile("rb") as stream:
            assert b"event: reset\n" in stream


def test_subscribers_share_one_listener_and_one_reader(url, job, api, monkeypatch):
    task = job.submit([1])
    deliveries, read = [], event_store.read

    def counted(*arguments):
        reading = read(*arguments)
        deliveries.extend(reading.events)
        return reading

    monkeypatch.setattr(event_store, "read", counted)
    with ExitStack() as stack:
        streams = [stack.enter_context(subscribed(api, task.id)) for _ in range(40)]
        assert {next(events).name for events in streams} == {"progress"}
        add_logs(url, task.id, [1])
        assert [next(events).data["message"] for events in streams] == [1] * 40
        assert len(deliveries) == 1
        # A listener that has been idle shows its ping.
        listeners = (
            "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND query ~ '^(LISTEN|SELECT 1$)'"
        )
        assert len(wait_until(lambda: query(url, listeners))) == 1


def test_an_outage_gives_503_and_streams_carry_on_after_it(url, job):
    task = job.submit([1])
    with Proxy(url) as proxy, closing(Fanout(proxy.url)) as app, serving(app) as api:
        assert api.get("/readyz").status_code == 200
        with subscribed(api, task.id) as events:
            next(events)
            proxy.refuse()
            proxy.drop()
            for path in ("/readyz", "/tasks", "/queues", *(f"/tasks/1{end}" for end in ("", "/events", "/results"))):
                answer = api.get(path)
                assert (answer.status_code, answer.headers["retry-after"]) == (503, "2"), path
                assert "database" in answer.json()["detail"]
            assert api.post("/tasks", json={"job": "scripted", "items": []}).status_code == 503
            assert api.get("/healthz").status_code == 200
            assert "fanout_database_up 0" in api.get("/metrics").text

            add_logs(url, task.id, [1, 2])
            proxy.resume()
            assert messages([next(events), next(events)]) == [1, 2]
            assert api.get("/readyz").status_code == 200

            query(url, "DELETE FROM fanout.task")
            assert list(events) == []


def test_a_download_that_loses_the_database_is_not_passed_off_as_whole(url, job):
    task = job.submit(["x" * 60_000] * 400)
    with Proxy(url) as proxy, closing(Fanout(proxy.url)) as app, serving(app) as api:
        with api.stream("GET", f"/tasks/{task.id}/results") as download, pytest.raises(httpx.TransportError):
            for _ in download.iter_bytes():
                proxy.refuse()
                proxy.drop()
        assert api.get("/healthz").status_code == 200


def test_an_abandoned_download_stops_reading(api, job, monkeypatch):
    task = job.submit([1])
    [record] = task.items()
    begun, ended, overdue = threading.Event(), threading.Event(), threading.Event()

    def endless(*_):
        begun.set()
        try:
            while not overdue.is_set():
                yield record
        finally:
            ended.set()

    monkeypatch.setattr(Task, "items", endless)
    with api.stream("GET", f"/tasks/{task.id}/results?format=csv"):
        assert begun.wait(30)
    stopped = ended.wait(30)
    overdue.set()
    assert stopped


def test_a_database_with_no_schema_gives_503_until_it_is_migrated(empty_url):
    with closing(Fanout(empty_url)) as app, serving(app) as api:
        for path in ("/readyz", "/tasks"):
            assert (api.get(path).status_code, "fanout migrate" in api.get(path).text) == (503, True)
        app.migrate()
        assert api.get("/tasks").json() == {"tasks": [], "next_cursor": None}

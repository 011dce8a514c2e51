"""Values and clients that are unusual, and must stall nothing."""

import csv
import io
import json
import math
import random
import socket
import sys
import uuid
from contextlib import ExitStack, closing, contextmanager
from urllib.parse import urlsplit

import dramatiq
import pytest
import xlsxwriter

from fanout_core import InvalidInput, files
from fanout_core.store.task import items
from fanout_core.supervisor.inline import inline_worker
from tests.support.postgres import query
from tests.watching.support import add_logs, serving, start_server, subscribed


@pytest.mark.parametrize("given", [range(10**19), range(10**7 + 1)])
def test_too_many_items_are_refused(app, given):
    with pytest.raises(InvalidInput, match="at most 10,000,000 items"):
        app.job("many")(lambda item, ctx: None).submit(given)


@pytest.mark.parametrize(
    ("change", "delay", "cause"),
    [
        ({"args": (math.nan,)}, None, "NaN"),
        ({"options": {"ratio": -math.inf}}, None, "-Infinity"),
        ({"message_id": "order-17"}, None, "'order-17' is not a UUID"),
        ({"message_id": 17}, None, "17 is not a UUID"),
        ({"message_id": f"urn:uuid:{uuid.UUID(int=1)}"}, None, "is not a UUID"),
        ({"queue_name": "a\0"}, None, "NUL"),
        ({}, math.nan, "delay"),
        ({}, 1e30, "delay"),
    ],
)
def test_a_message_that_cannot_be_stored_is_refused(app, url, change, delay, cause):
    actor = dramatiq.actor(lambda *_: None, actor_name="plain", broker=app.broker)
    with pytest.raises(InvalidInput, match=cause):
        app.broker.enqueue(actor.message().copy(**change), delay=delay)
    app.broker.enqueue(actor.message("NaN", "Infinity").copy(message_id=uuid.uuid4().hex.upper()), delay=-1)
    assert query(url, "SELECT count(*) FROM fanout.queue") == [(1,)]


def test_an_encoder_that_does_not_write_json_is_refused(app, monkeypatch):
    monkeypatch.setattr(dramatiq.message, "global_encoder", dramatiq.PickleEncoder())
    with pytest.raises(InvalidInput, match="not JSON"):
        dramatiq.actor(lambda: None, actor_name="plain", broker=app.broker).send()


@contextmanager
def integers_of_any_length():
    default = sys.get_int_max_str_digits()
    sys.set_int_max_str_digits(0)
    try:
        yield
    finally:
        sys.set_int_max_str_digits(default)


def test_a_client_with_default_settings_reads_whatever_a_worker_stored(app, tmp_path):
    huge, digits = 10**5000, "1" + "0" * 5000
    deep = json.loads("[" * 100 + "]" * 100)
    stored = [1, {"n": -huge, "m": 2}, 10**400, 1.7e308, "\0\ud800", {"\udfff": 1}, deep]
    expected = [1, {"n": f"-{digits}", "m": 2}, *stored[2:]]

    @app.job("awkward")
    def awkward(item, ctx):
        ctx.log("working", value=stored[int(item.key)])
        return stored[int(item.key)]

    awkward.on_finish(lambda task: huge)
    with integers_of_any_length(), inline_worker(app):
        task = awkward.submit(stored, params={"n": huge})
        task.wait(60)

    assert (task.status().succeeded, task.status().result, task.params) == (7, digits, {"n": digits})
    assert [(record.data, record.result) for record in task.items()] == list(zip(expected, expected, strict=True))
    assert sum(event.kind == "log" for event in task.events(0) if event.data) == 7
    for ending in ("jsonl", "csv", "xlsx"):
        files.write_results(task.items, tmp_path / f"out.{ending}")
    assert [json.loads(line)["result"] for line in (tmp_path / "out.jsonl").read_text().splitlines()] == expected
    assert len(list(csv.reader(io.StringIO((tmp_path / "out.csv").read_text())))) == 8
    assert len(list(files.read_items(tmp_path / "out.xlsx"))) == 7
    with serving(app) as api:
        assert [item["result"] for item in api.get(f"/tasks/{task.id}/items").json()["items"]] == expected
        with subscribed(api, task.id, 0) as events:
            assert sum(event.name == "log" for event in events) == 7


@pytest.mark.slow
@pytest.mark.parametrize("alphabet", ["0123456789abcdefghijklmnopqrstuvwxyz", "ab"], ids=["plain", "compressed"])
def test_an_export_reads_each_large_item_once(app, url, monkeypatch, alphabet):
    text = "".join(random.Random(0).choices(alphabet, k=65_000))
    task = app.job("large")(lambda item, ctx: None).submit([text] * 400)
    fetches = "SELECT pg_stat_get_xact_numscans(indexrelid) FROM pg_index, pg_class c WHERE indrelid = reltoastrelid"
    fetches += " AND c.oid = 'fanout.item'::regclass"
    page, counts = items.page, []

    def counted(db, *arguments, **options):
        with db.transaction() as session:
            [(before,)] = session.rows(fetches)
            records = page(session, *arguments, **options)
            counts.append((len(records), session.rows(fetches)[0][0] - before))
            return records

    monkeypatch.setattr(items, "page", counted)
    assert sum(record.data == text for record in task.items()) == 400
    assert sum(fetched for _, fetched in counts) == 400
    assert max(size for size, _ in counts) < 70


@pytest.mark.parametrize("inline", [False, True], ids=["shared text", "inline text"])
def test_text_that_looks_like_a_workbooks_escape_stays(tmp_path, inline):
    texts = ["_x000D_", "a_x000D_\nb", "_x005F_", "x005F_", "_x005F_x", "First_x0020_Name", "a\rb", "a\x01b"]
    with xlsxwriter.Workbook(tmp_path / "in.xlsx", {"constant_memory": inline}) as book:
        book.add_worksheet().write_column(0, 0, ["text", *texts])
    assert [item.data["text"] for item in files.read_items(tmp_path / "in.xlsx")] == texts


@pytest.mark.slow
def test_the_server_stops_quietly_with_subscribers_that_never_read(fleet):
    server, url = start_server(fleet)
    fleet.run("submit", "capped", "--param", "count:=1")
    [task] = fleet.client.tasks()
    add_logs(fleet.url, task.id, range(100), 7000)
    with ExitStack() as stack:
        clients = [stack.enter_context(closing(socket.socket())) for _ in range(100)]
        for client in clients:
            # Small segments keep the server's own buffer for this socket small, so that it fills.
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            client.connect(("127.0.0.1", urlsplit(url).port))
            client.sendall(f"GET /tasks/{task.id}/events?after=0 HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        for client in clients:
            seen = b""
            while b"event: log" not in seen:
                seen += client.recv(512)
        assert server.terminate() == 0
    # Had it waited for the end of its grace period, it would have said so.
    assert [line["event"] for line in server.logs()] == ["server_ready"]
    assert "Traceback" not in server.stderr

"""The bundled jobs from submit to close, against the mock LLM."""

import json
from datetime import date
from decimal import Decimal

import openpyxl
import pytest

from fanout_core import Conflict, files
from fanout_core.api import operating
from fanout_core.documents import reading
from fanout_core.model import typed
from fanout_core.runtime.run.steps import stored_name
from fanout_core.supervisor.inline import inline_worker
from fanout_core.testing import call_handler
from fanout_core.testing.throwaway import redirected
from fanout_workers import app, extract_documents, synthetic
from fanout_workers.jobs import extract_part
from fanout_workers.params import Questions
from fanout_workers.prompt import request_for
from fanout_workers.samples import make_pdf, write_samples
from fanout_workers.settings import read_settings
from tests.documents.word_files import make_docx, paragraph
from tests.release.test_dumps import dump_of
from tests.support.llm import completion, refusal
from tests.support.postgres import query
from tests.support.results import exported
from tests.support.waiting import wait_until

FIELDS = {"fields": "date,total due"}


@pytest.fixture
def folder(url, tmp_path, llm):
    """The sample documents, with a worker running. It stops before the mock does."""
    write_samples(tmp_path)
    with redirected(app, url), inline_worker(app):
        wait_until(lambda: app.broker.session.host.shared.ready)
        yield tmp_path


@pytest.fixture
def parsed(monkeypatch):
    """An entry for each time that a file is parsed."""
    calls, parse = [], reading.read
    monkeypatch.setattr(reading, "read", lambda *given, **options: calls.append(given) or parse(*given, **options))
    return calls


def sheet_of(task, path):
    files.write_results(task.items, path)
    headings, *rows = openpyxl.load_workbook(path).active.values
    return {row[0]: dict(zip(headings, row, strict=True)) for row in rows}


def test_from_a_mixed_folder_to_a_checked_spreadsheet(folder, llm, parsed, monkeypatch):
    monkeypatch.setenv("FANOUT_LLM_INPUT_PRICE", "2.50")
    monkeypatch.setenv("FANOUT_LLM_OUTPUT_PRICE", "10")
    (papers := folder / "papers").mkdir()
    (papers / "a.pdf").write_bytes(make_pdf(["Title", "Methods\nSize: 1,200\nBlind: yes\nEnded: 2024-02-29"]))
    (papers / "b.docx").write_bytes(make_docx(paragraph("Size: 35") + paragraph("Design: =1+1")))
    (papers / "c.html").write_text("<p>Size: many<p>Blind: no")
    (papers / "d.txt").write_text("Something forbidden")
    (papers / "data.xlsx").touch()
    llm.rule = lambda body: refusal(403, "flagged") if "forbidden" in str(body) else None
    kinds = {"size": "number", "blind": "yes_no", "ended": "date", "design": "text"}
    params = {"folder": str(papers), "quotations": True, "fields": [{"name": n, "type": t} for n, t in kinds.items()]}

    task = extract_documents.submit(params=params, sample=1)
    status = task.wait(60, stop_on_pause=True)
    assert (status.state, status.settled, status.projected["usd"]) == ("paused", 1, Decimal("0.048"))
    task.resume(budget={"usd": 0.025})
    status = task.wait(60, stop_on_pause=True)
    assert (status.state, status.settled, "budget" in status.error) == ("paused", 2, True)
    task.resume(budget={"usd": 1})
    status = task.wait(60)
    assert (status.state, status.succeeded, status.failed) == ("completed", 3, 1)
    assert status.result == {"files_not_read": 1, "names": ["data.xlsx"]}
    assert status.spent == {"tokens": 4 * 4200, "usd": Decimal("0.048")}  # The fourth showed that the 403 was d.txt's.
    a, b, c, d = sheet_of(task, folder / "out.xlsx").values()
    assert list(a)[3:8] == ["size", "size (quotation)", "size (page)", "size (check)", "blind"]
    assert list(a.values())[3:8] == [1200, "Size: 1,200", 2, "quotation found", True]
    assert (a["ended"].date(), a["to check"]) == (date(2024, 2, 29), None)
    assert (b["size"], b["size (page)"], b["design"]) == (35, None, "=1+1")
    assert (c["size"], c["blind"]) == (None, False)
    assert c["to check"].startswith('size: the model said "many", which is not a number')
    assert "403 (flagged)" in d["error"]

    (papers / "d.txt").write_text("Size: 4")
    del llm.requests[:], parsed[:]
    again = extract_documents.submit(params=params)
    assert (again.wait(60).succeeded, len(llm.requests), len(parsed)) == (4, 1, 1)
    assert again.status().spent["tokens"] == 4200
    assert (again.rerun(FIELDS).wait(60).succeeded, len(llm.requests), len(parsed)) == (4, 5, 1)
    again.redo(["a.pdf"], refresh=["ask"])
    assert (again.wait(60).succeeded, len(llm.requests), len(parsed)) == (4, 6, 1)
    again.redo(["b.docx"], refresh=["llm"])
    assert (again.wait(60).succeeded, len(llm.requests), len(parsed)) == (4, 7, 1)
    assert [(call.provider, call.usd) for call in again.calls("b.docx")] == [("llm", Decimal("0.012"))]


def test_an_answer_that_an_earlier_release_cached_is_not_paid_for_again(llm):
    """Release 0.2.0 stored it in this form, as the step `ask` with this key."""
    settings, questions = read_settings(), Questions(fields={"total": ""})
    key = [settings.llm_server, request_for("Total: 1", questions, settings)]
    said = {"total": {"value": "12", "quote": None}}
    cache = {("extract_part", stored_name("ask", key)): json.dumps({"said": said})}
    run = call_handler(extract_part, {"text": "Total: 1", "start": 0}, params=questions, cache=cache)
    assert (run.result[0]["said"], llm.requests) == (said, [])


@pytest.mark.parametrize("again", ["rerun", "retry_failed"])
def test_refreshing_the_llm_reaches_the_answers_of_an_earlier_release(empty_url, llm, fleet, again):
    questions, data = Questions(fields={"total": ""}), {"text": "Total: 1", "start": 0}
    key = [read_settings().llm_server, request_for(data["text"], questions, read_settings())]
    query(empty_url, dump_of("0002"))
    query(
        empty_url,
        """WITH t AS (
               INSERT INTO fanout.task (job, queue, key, priority, params, remote, has_finish, state, started_at,
                   closed_at, frozen, listed, total, failed)
               VALUES ('extract_part', 'extract', 'old', 0, %(params)s, false, false, 'completed', now(), now(),
                   true, 1, 1, 1) RETURNING id
           ), i AS (
               INSERT INTO fanout.item (task_id, position, key, data, state, error)
               SELECT id, 0, 0, %(data)s, 'failed', 'no' FROM t
           ), s AS (INSERT INTO fanout.step (task_id, position, name, value) SELECT id, 0, %(name)s, %(value)s FROM t)
           INSERT INTO fanout.cache (job, step, group_name, digest, value, stored_at, expires_at)
           VALUES ('extract_part', 'ask', '', right(%(name)s, 64), %(value)s, now(), now() + '1 day')""",
        {
            "params": questions.model_dump_json(),
            "data": json.dumps(data),
            "name": stored_name("ask", key),
            "value": json.dumps({"said": {"total": {"value": "stale", "quote": None}}}),
        },
    )

    def answer(task):
        return task.run(progress=False).item("0").result[0]["said"]["total"]["value"], len(llm.requests)

    with redirected(app, empty_url):
        app.migrate()
        [task] = app.tasks(key="old")
        assert answer(task.rerun()) == ("stale", 0)
        assert answer(getattr(task, again)(refresh=["llm"]) or task) == ("1", 1)


def test_a_long_document_is_read_in_a_subtask_and_its_parts_are_paid_for_once(folder, llm, monkeypatch):
    monkeypatch.setenv("FANOUT_LLM_MAX_CHARACTERS", "1500")
    operating.set_queue(app, "extract", 1)
    filler = "Nothing of note happened here. " * 35
    pages = [
        f"One\nSize: 120\nSite: Oslo\n{filler}",
        f"Two\n{filler}",
        f"Three\n{filler}\nSize: 80\nSite: Bergen\nEnd: May",
    ]
    (folder / "long.pdf").write_bytes(make_pdf(pages))
    fields = [{"name": "size", "type": "number"}, {"name": "site", "type": "list"}, {"name": "end"}]
    llm.rule = lambda body: refusal(400, "not now") if "Bergen" in str(body) else None
    task = extract_documents.submit([str(folder / "long.pdf")], params={"fields": fields, "quotations": True})
    assert task.wait(60).failed == 1
    assert "part 3 was not read" in next(task.items()).error

    llm.rule = lambda body: None
    llm.requests.clear()
    task.retry_failed()
    assert (task.wait(60).succeeded, len(llm.requests)) == (1, 1)
    [item] = task.items()
    assert item.result["fields"] == {"size": 120, "site": ["Oslo", "Bergen"], "end": "May"}
    assert item.result["warnings"] == {"size": "the parts disagree: 120 (page 1), 80 (page 3)"}
    assert (item.result["parts"], item.result["llm_truncated"], item.spent["tokens"]) == (3, False, 4 * 4200)
    again = task.rerun()
    assert (again.wait(60).succeeded, len(llm.requests)) == (1, 1)
    again.redo([item.key], refresh=["ask"])
    assert (again.wait(60).succeeded, len(llm.requests)) == (1, 4)


def test_the_columns_beside_a_value_follow_its_correction(folder):
    (folder / "a.txt").write_text("Size: many\nAge: old\nTown: Oslo\nSite: Bergen")
    fields = [{"name": "size", "type": "number"}, {"name": "age", "type": "number"}, {"name": "town"}, {"name": "site"}]
    task = extract_documents.submit([str(folder / "a.txt")], params={"fields": fields, "quotations": True})
    assert task.wait(60).succeeded == 1

    def cells(*headings):
        [row] = exported(task, "csv")
        assert [task.to_polars()[heading][0] or "" for heading in headings] == [row[each] for each in headings]
        return [row[heading] for heading in headings]

    task.correct("0", {"size": 12, "town": "Oslo", "site": "Paris"})
    assert cells("to check") == ['age: the model said "old", which is not a number, with no unit']
    assert cells("town (check)", "town (quotation)") == ["accepted by a person", "Town: Oslo"]
    assert cells("site (check)", "site (quotation)", "site (page)") == ["corrected by a person", "", ""]
    task.correct("0", {"age": None})
    assert cells("to check", "age (check)") == ["", "accepted by a person"]


def test_a_folder_with_no_documents_says_what_it_holds(folder):
    (folder / "old").mkdir()
    (folder / "old/a.doc").touch()
    status = extract_documents.submit(params={"folder": str(folder / "old")}).wait(60)
    assert (status.state, "holds only files such as a.doc" in status.error) == ("failed", True)


def test_a_folder_is_read_within_the_limit_and_the_corrupt_file_fails_alone(folder, llm):
    llm.seconds = 0.2
    task = extract_documents.submit(params={"folder": str(folder), **FIELDS})
    status = task.wait(60)
    assert (status.state, status.succeeded, status.failed) == ("completed", 11, 1)
    items = {item.key: item for item in task.items()}
    assert (items["scans/corrupt.pdf"].state, items["scans/corrupt.pdf"].attempts) == ("failed", 1)
    assert items["invoices/2025/0417.pdf"].result["fields"] == {"date": "2025-11-03", "total due": "€360.00"}
    assert items["invoices/2025/0417.pdf"].result.keys() >= {"pages", "text", "truncated", "llm_truncated"}
    assert task.status().spent == {"tokens": 11 * 4200, "unpriced_calls": 11}
    assert items["scans/receipt.pdf"].result["fields"] == {"date": None, "total due": None}
    assert len({request.headers["Idempotency-Key"] for request in llm.requests}) == len(llm.requests) == 11
    assert max(request.running for request in llm.requests) <= 5


def test_a_429_shuts_the_limit_and_the_retry_does_not_parse_again(folder, llm, parsed):
    operating.set_limit(app, "llm", concurrency=1)
    llm.script.append(refusal(429, kind="requests", code="rate_limit_exceeded", retry_after=1))
    task = extract_documents.submit(params={"folder": str(folder / "invoices"), **FIELDS})
    assert task.wait(60).succeeded == 4
    refused, *later = llm.requests
    assert min(request.time for request in later) >= refused.time + 1
    assert [request.headers["Idempotency-Key"] for request in later].count(refused.headers["Idempotency-Key"]) == 1
    assert (len(parsed), sorted(item.attempts for item in task.items())) == (4, [1, 1, 1, 1])


def test_a_malformed_answer_is_retried(folder, llm, monkeypatch):
    definition = extract_documents.definition
    monkeypatch.setitem(vars(definition.policy), "backoff", 0)
    llm.script.append(completion("Certainly! The date is"))
    task = extract_documents.submit([str(folder / "invoices/2025/0417.pdf")], params=FIELDS)
    task.wait(60)
    [item] = task.items()
    assert (item.attempts, item.result["fields"]["date"]) == (2, "2025-11-03")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reply", "calls"),
    [(refusal(401), 1), (refusal(429, code="insufficient_quota"), 1), (refusal(403), 2), (refusal(400), 2)],
)
def test_a_refusal_that_every_document_would_get_pauses_the_task(folder, llm, reply, calls):
    operating.set_queue(app, "extract", 1)
    llm.rule = lambda body: reply
    task = extract_documents.submit(params={"folder": str(folder / "invoices"), **FIELDS})
    status = task.wait(60, stop_on_pause=True)
    assert f"the LLM answered {reply.status}" in status.error
    assert (status.state, status.settled, len(llm.requests)) == ("paused", 0, calls)
    llm.rule = lambda body: None
    task.resume()
    assert task.wait(60).succeeded == 4
    assert {item.attempts for item in task.items()} == {1}


@pytest.mark.parametrize("setting", ["FANOUT_LLM_URL", "FANOUT_LLM_MODEL"])
def test_nothing_is_sent_without_fields_or_without_a_setting(folder, llm, parsed, monkeypatch, setting):
    invoices = {"folder": str(folder / "invoices")}
    assert extract_documents.submit(params=invoices).wait(60).succeeded == 4
    monkeypatch.delenv(setting)
    status = extract_documents.submit(params=invoices | FIELDS).wait(60)
    assert (status.state, status.total) == ("failed", 0)
    assert f"set {setting} on" in status.error
    task = extract_documents.submit([str(folder / "reports/q2.pdf")], params=FIELDS)
    task.wait(60)
    assert f"set {setting} on" in next(task.items("failed")).error
    assert (llm.requests, len(parsed)) == ([], 4)


@pytest.mark.slow
@pytest.mark.parametrize("fields", ["date", ["date"], {"date": "when it was sent"}, [{"name": "date"}]])
def test_params_as_earlier_releases_stored_them_still_run_and_match_their_key(folder, monkeypatch, fields):
    params = {"folder": str(folder / "invoices/2026"), "fields": fields}
    with monkeypatch.context() as patch:
        patch.setattr(typed, "encode_params", lambda *_, **__: json.dumps(params))
        task = extract_documents.submit(params=params, key="nightly")
    assert (task.params, task.wait(60).succeeded) == (params, 2)
    assert next(task.items()).result["fields"] == {"date": "2026-01-12"}
    assert extract_documents.submit(params=params, key="nightly").id == task.id
    with pytest.raises(Conflict):
        extract_documents.submit(params=params | {"quotations": True}, key="nightly")
    again = task.rerun()
    assert (again.wait(60).succeeded, again.params["fields"][0]["type"]) == (2, "text")


def test_each_call_has_its_limit_and_the_text_can_be_left_out(tmp_path, llm):
    (tmp_path / "a.txt").write_text("Date: today")
    run = call_handler(extract_documents, {"path": str(tmp_path / "a.txt")}, params=FIELDS | {"omit_text": True})
    assert ([use.name for use in run.limits], "text" in run.result) == (["parser", "llm"], False)


def test_synthetic_takes_its_numbers_as_text(folder):
    status = synthetic.submit(params={"count": "50", "fail_rate": "0.2"}).wait(60)
    assert (status.state, status.total) == ("completed", 50)
    assert 0 < status.failed < 25
    status = synthetic.submit(params={"count": "many"}).wait(60)
    assert (status.state, "count" in status.error) == ("failed", True)

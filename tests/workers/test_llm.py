"""The LLM call, against a local mock that enforces the API's shapes."""

import json
import logging
import socket
import traceback
from base64 import b64encode
from decimal import Decimal

import httpx2
import pytest

from fanout_core import Fanout
from fanout_core.model.errors import PauseTask, PermanentError
from fanout_core.model.grading import grade
from fanout_core.model.response import HttpError
from fanout_core.testing import ItemRun, call_handler
from fanout_workers import extract_documents
from fanout_workers.jobs import extract_part
from fanout_workers.llm import MalformedAnswer
from fanout_workers.refusals import MAX_RESPONSE_BYTES, Refused
from fanout_workers.settings import provider_options
from tests.support.llm import Reply, completion, extract, refusal

ANSWER = '{"total": "12", "date": null}'
LONG = "Date: May\n" + "".join(f"Line {number} of it.\n" for number in range(1500)) + "Total: 12"


def part(text):
    return ItemRun(extract_part, {"text": text, "start": 0}, params={"fields": {"total": "the sum due", "date": ""}})


def ask(text="Invoice\nTotal: 12 €"):
    """The values that any reading of the text gave."""
    said = [reading["said"] for reading in part(text).call()]
    return {name: answer["value"] for each in said for name, answer in each.items() if answer["value"]}


def text_of(body):
    return body["messages"][-1]["content"]


def failure(kind, match=None):
    with pytest.raises(kind, match=match) as caught:
        ask()
    return caught.value


def test_the_official_client_understands_the_mock(llm):
    import openai  # Here, since it is slow to import and every test process collects this file.

    chat = openai.OpenAI(base_url=llm.url, api_key=llm.key, max_retries=0).chat.completions
    request = {"model": llm.model, "messages": [{"role": "user", "content": "hello"}]}
    openai.types.chat.ChatCompletion.model_validate_json(chat.with_raw_response.create(**request).text, strict=True)
    llm.script.append(refusal(429, code="insufficient_quota"))
    with pytest.raises(openai.RateLimitError) as caught:
        chat.create(**request)
    assert caught.value.code == "insufficient_quota"
    loose = {"name": "x", "strict": True, "schema": {"type": "object", "properties": {"a": {"type": "string"}}}}
    with pytest.raises(openai.BadRequestError, match="strict"):
        chat.create(**request, response_format={"type": "json_schema", "json_schema": loose})


@pytest.mark.parametrize("ending", ["", "/", "/chat/completions", "?api-version=1"])
def test_fields_are_extracted(llm, monkeypatch, ending):
    monkeypatch.setenv("FANOUT_LLM_URL", llm.url + ending)
    assert ask() == {"total": "12 €"}
    [request] = llm.requests
    assert (request.body["max_tokens"], request.body["temperature"]) == (2448, 0)
    assert "total: the sum due" in request.body["messages"][0]["content"]
    assert request.path.endswith("?api-version=1") == ("?" in ending)


def test_a_server_that_needs_no_key_is_sent_none(llm, monkeypatch):
    llm.key = None
    monkeypatch.delenv("FANOUT_LLM_API_KEY")
    ask()
    assert "Authorization" not in llm.requests[0].headers


def cuts_in_silence(body):
    """As Ollama does, at four characters to a token: it keeps the end, and says how much it read."""
    kept = text_of(body)[-4 * 4096 :]
    return extract(body | {"messages": [{"content": kept}]}, tokens=(len(kept) // 4, 20))


def refuses_the_length(body):
    reason = "This model's maximum context length is 4096 tokens"
    if "max_tokens" in body:  # vLLM counts the bound, too.
        return refusal(
            400, f"{reason}. However, you requested 9000 tokens (808 in the messages, 8192 in the completion)"
        )
    return refusal(400, reason) if len(text_of(body)) > 9000 else None


def runs_out_of_room(body):
    return completion('{"tot', finish_reason="length", tokens=(8000, 5)) if len(text_of(body)) > 9000 else None


@pytest.mark.parametrize("server", [cuts_in_silence, refuses_the_length, runs_out_of_room])
def test_a_text_that_does_not_fit_is_read_whole_in_smaller_parts(llm, server):
    llm.rule = server
    assert ask(LONG) == {"date": "May", "total": "12"}
    assert len({json.dumps(request.body) for request in llm.requests}) == len(llm.requests)
    smaller = [text_of(request.body) for request in llm.requests if len(text_of(request.body)) <= 9000]
    assert {line for text in smaller for line in text.splitlines()} >= set(LONG.splitlines())


def test_a_retry_repeats_no_request_that_was_answered(llm):
    llm.rule = lambda body: refusal(503) if len(llm.requests) == 4 else runs_out_of_room(body)
    run = part(LONG)
    with pytest.raises(HttpError):
        run.call()
    run.call()
    answered = [text_of(request.body) for request in llm.requests if request.status == 200]
    assert len(answered) == len(set(answered))


def test_a_server_that_reports_no_usage_still_spends(llm, monkeypatch):
    monkeypatch.setenv("FANOUT_LLM_OUTPUT_PRICE", "1")
    llm.script.append(Reply(200, completion(ANSWER).body | {"usage": None}))
    (run := part("Total: 12")).call()
    assert run.spent["tokens"] > run.spent["usd"] * 10**6 > 0


@pytest.mark.parametrize(("price", "usd"), [("", Decimal("0.00072")), ("1", Decimal("0.004"))])
def test_a_call_has_the_public_price_unless_the_settings_give_one(llm, monkeypatch, price, usd):
    llm.model = "gpt-4o-mini"
    monkeypatch.setenv("FANOUT_LLM_MODEL", llm.model)
    monkeypatch.setenv("FANOUT_LLM_INPUT_PRICE", price)
    (run := part("Total: 12")).call()
    assert (run.spent, [call.usd for call in run.calls]) == ({"tokens": 4200, "usd": usd}, [usd])


def test_the_provider_is_declared_with_the_address_and_the_key(llm, monkeypatch):
    monkeypatch.setenv("FANOUT_LLM_URL", f"{llm.url}/chat/completions")
    provider = Fanout().provider("llm", **provider_options())
    assert (provider.url, provider.key()) == (llm.url, llm.key)
    monkeypatch.setenv("FANOUT_LLM_TIMEOUT", "soon")
    assert Fanout().provider("llm", **provider_options()).url is None


def test_no_secret_of_the_url_is_on_record(llm, monkeypatch):
    llm.key = None
    monkeypatch.setenv("FANOUT_LLM_URL", llm.url.replace("//", "//user:hunter2@") + "?key=hunter3")
    llm.script.append(refusal(400, "you are user:hunter2 at ?key=hunter3"))
    with pytest.raises(Refused):
        (run := part("Total: 12")).call()
    assert len(run.calls) == 2 and "hunter" not in repr(run.calls)


def test_a_count_that_leaves_out_cached_tokens_is_no_cut(llm):
    llm.script.append(completion(ANSWER, tokens=(1, 20)))
    assert ask() == {"total": "12"}


@pytest.mark.parametrize(
    "reply",
    [
        completion('{"total": "111', finish_reason="length", tokens=(9000, 8192)),
        completion(json.dumps({"total": "1" * MAX_RESPONSE_BYTES, "date": None})),
    ],
)
def test_a_model_that_never_stops_is_given_up_and_its_tokens_are_counted(llm, reply):
    llm.rule = lambda body: reply
    run = part(LONG)
    with pytest.raises(PermanentError, match="FANOUT_LLM_MAX_OUTPUT_TOKENS"):
        run.call()
    assert len({text_of(request.body) for request in llm.requests}) == 3
    assert len(llm.requests) == 3 + (reply.body["choices"][0]["finish_reason"] == "length")  # First with less room.
    assert run.spent["tokens"] == len(llm.requests) * reply.body["usage"]["total_tokens"]


def test_a_model_that_wants_the_bound_under_its_new_name_gets_it(llm):
    reason = (
        "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."
    )
    llm.rule = lambda body: refusal(400, reason) if "max_tokens" in body else None
    assert ask() == ask() == {"total": "12 €"}
    assert [request.body.get("max_completion_tokens") for request in llm.requests] == [None, 2448, 2448]


def test_a_model_that_reasons_gets_all_the_room_from_then_on(llm):
    cut_short = completion("<think>Hm", finish_reason="length", tokens=(90, 2448))
    llm.rule = lambda body: cut_short if body["max_tokens"] < 5000 else None
    assert ask() == ask() == {"total": "12 €"}
    assert [request.body["max_tokens"] for request in llm.requests] == [2448, 8192, 8192]


def format_of(body):
    return body.get("response_format", {}).get("type")


@pytest.mark.parametrize(
    ("is_refused", "reason", "refusals"),
    [
        (lambda body: format_of(body) == "json_schema", "This response_format type is unavailable now", 1),
        (lambda body: format_of(body) == "json_schema", "Invalid schema: expected at most 1000 enum values", 1),
        (lambda body: format_of(body), "response_format: too many parameters with union types", 2),
        (lambda body: "temperature" in body, "Unsupported value: 'temperature' does not support 0", 1),
        (lambda body: body.get("enable_thinking", True), "enable_thinking must be false for non-streaming calls", 1),
    ],
)
def test_what_a_server_refuses_is_done_without_from_then_on(llm, is_refused, reason, refusals):
    llm.rule = lambda body: refusal(400, reason) if is_refused(body) else completion(ANSWER)
    assert ask() == ask() == {"total": "12"}
    assert [request.status for request in llm.requests] == [400] * refusals + [200, 200]


@pytest.mark.parametrize(
    "error",
    [
        {"message": "Range of input length should be [1, 30720]"},
        {"message": "Your request exceeded model token limit: 8192"},
        {"message": "Prompt exceeds max length"},
        {"message": "Please reduce the length of the messages or completion."},
        {"message": "This model's maximum prompt length is 4096"},
        {"message": "The prompt is longer than the maximum model length of 4096"},
        {"message": "Provider returned error", "metadata": {"raw": "prompt is too long"}},
    ],
)
def test_each_providers_words_for_too_long_lead_to_smaller_parts(llm, error):
    llm.rule = lambda body: (
        Reply(400, {"error": error}) if len(text_of(body)) > 18_000 else extract(body, tokens=(4500, 9))
    )
    assert ask(LONG) == {"date": "May", "total": "12"}


@pytest.mark.parametrize(
    ("usage", "more", "doubt"),
    [
        ((7400, 20), {}, None),
        ((8100, 200), {}, None),
        (None, {}, "it does not say how much it read"),
        ((1, 20), {}, "it says that it read 1 tokens"),
        ((7000, 20), {}, "it says that it read 7,000 tokens"),
        ((8100, 200), {"system_fingerprint": "fp_ollama"}, "the answer may have run past the end of its context"),
    ],
)
def test_an_answer_to_a_prompt_that_may_have_been_cut_is_marked(llm, tmp_path, usage, more, doubt):
    (tmp_path / "a.txt").write_text(LONG)
    llm.script.append(
        Reply(200, completion(ANSWER, tokens=usage or (0, 0)).body | more | ({} if usage else {"usage": None}))
    )
    result = call_handler(extract_documents, str(tmp_path / "a.txt"), params={"fields": "total,date"}).result
    warning = f"the LLM's server may have cut the text, since {doubt}"
    assert result["warnings"] == (dict.fromkeys(["total", "date"], warning) if doubt else {})
    assert bool(result["_columns"]["to check"]) == bool(doubt)


@pytest.mark.parametrize(("setting", "sent"), [("json_object", {"type": "json_object"}), ("text", None)])
def test_a_setting_selects_a_plainer_format(llm, monkeypatch, setting, sent):
    monkeypatch.setenv("FANOUT_LLM_FORMAT", setting)
    llm.script.append(completion(ANSWER))
    assert (ask(), llm.requests[0].body.get("response_format")) == ({"total": "12"}, sent)


@pytest.mark.parametrize(
    "content",
    [
        f"```json\n{ANSWER}\n```",
        f"Here it is: {ANSWER} Anything else?",
        f'<think>Perhaps {{"total": "99", "date": null}}?</think>\n{ANSWER}',
        f'{{"total": "99", "date": null}} would be wrong.</think>{ANSWER}',
        [
            {"type": "thinking", "thinking": "{}"},
            {"type": "text", "text": ANSWER[:5]},
            {"type": "text", "text": ANSWER[5:]},
        ],
    ],
)
def test_a_loose_answer_is_read(llm, content):
    llm.script.append(completion(content))
    assert (ask(), len(llm.requests)) == ({"total": "12"}, 1)


@pytest.mark.parametrize(
    "reply",
    [
        completion("The total is 12."),
        completion('{"total": "12"}'),
        completion('["total", "date"]'),
        completion(None),
        completion("[" * 100_000),
        Reply(200, {"choices": []}),
        Reply(200, b"<html>\xff"),
    ],
)
def test_a_malformed_answer_is_transient(llm, reply):
    llm.script.append(reply)
    assert grade(failure(MalformedAnswer)).kind == "other"


@pytest.mark.parametrize(
    "reply",
    [
        completion(None, declined="no"),
        completion("", finish_reason="content_filter"),
        Reply(200, {"choices": [{"finish_reason": "content_filter: PROHIBITED_CONTENT"}]}),
    ],
)
def test_a_declined_document_fails_at_once(llm, reply):
    llm.script.append(reply)
    failure(PermanentError, "declined")


@pytest.mark.parametrize(
    ("reply", "advice"),
    [
        (refusal(401), "FANOUT_LLM_API_KEY"),
        (Reply(403, b"<h1>Forbidden</h1>"), "FANOUT_LLM_API_KEY"),
        (refusal(402), "quota"),
        (refusal(400, "Your credit balance is too low"), "quota"),
        (Reply(400, [{"error": {"code": 400, "message": "API key not valid"}}]), "FANOUT_LLM_API_KEY"),
        (refusal(400, "the request exceeds the available context size"), "fewer fields"),
        (Reply(200, {"error": {"code": 402, "message": "no credit"}}), "quota"),
        (refusal(429, code="insufficient_quota"), "quota"),
        (refusal(429, kind="insufficient_quota", code="credit_balance_exhausted"), "quota"),
        (refusal(404, code="model_not_found"), "FANOUT_LLM_MODEL"),
        (Reply(308, b"", {"Location": "/elsewhere"}), "FANOUT_LLM_URL"),
    ],
)
def test_what_every_item_would_meet_pauses_the_task(llm, reply, advice):
    llm.rule = lambda body: reply
    failure(PauseTask, advice)
    assert len(llm.requests) <= 2


@pytest.mark.parametrize(("status", "permanent"), [(400, True), (403, True), (500, False), (503, False)])
def test_other_refusals_are_graded_by_status(llm, status, permanent):
    llm.script.append(refusal(status, "the server's reason"))
    assert (grade(failure(Refused if permanent else HttpError, "the server's reason")).kind == "permanent") == permanent


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ({"error": {"code": 429, "message": "slow down"}}, "throttled"),
        ({"choices": [{"error": {"code": 502, "message": "upstream"}, "finish_reason": "error"}]}, "outage"),
        ({"error": {"type": "invalid_request_error", "message": "bad text"}}, "permanent"),
        ({"error": "something broke"}, "other"),
    ],
)
def test_an_error_inside_a_200_is_graded(llm, body, kind):
    llm.script.append(Reply(200, body))
    assert grade(failure((Refused, HttpError))).kind == kind


def test_a_rate_limit_carries_its_delay(llm):
    llm.rate, llm.window = 1, 600
    ask()
    error = failure(HttpError)
    assert (grade(error).status, grade(error).kind) == (429, "throttled")
    assert 0 < grade(error).retry_after <= 600
    assert [request.status for request in llm.requests] == [200, 429]


@pytest.mark.parametrize("reply", [Reply(hang=True), Reply(drip=True)])
def test_an_answer_that_never_ends_times_out(llm, monkeypatch, reply):
    monkeypatch.setenv("FANOUT_LLM_TIMEOUT", "0.2")
    llm.script.append(reply)
    assert grade(failure(httpx2.ReadTimeout, "FANOUT_LLM_TIMEOUT")).kind == "outage"


def test_an_endpoint_that_is_down_is_transient(monkeypatch):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        monkeypatch.setenv("FANOUT_LLM_URL", f"http://127.0.0.1:{not_listening.getsockname()[1]}")
        monkeypatch.setenv("FANOUT_LLM_MODEL", "mock")
        assert grade(failure(httpx2.ConnectError, "127.0.0.1")).kind == "outage"


def test_no_url_is_a_clear_error(monkeypatch):
    monkeypatch.setenv("FANOUT_LLM_URL", "")
    failure(PermanentError, "set FANOUT_LLM_URL")


def test_a_key_may_end_in_a_newline(llm, monkeypatch):
    monkeypatch.setenv("FANOUT_LLM_API_KEY", llm.key + "\n")
    assert ask()["total"] == "12 €"


@pytest.mark.parametrize(
    ("name", "value", "kind"),
    [
        ("FANOUT_LLM_API_KEY", "sk-hunter2", PauseTask),
        ("FANOUT_LLM_API_KEY", "sk-hunter2\nsk", PermanentError),
        ("FANOUT_LLM_API_KEY", "“sk-hunter2”", PermanentError),
        ("FANOUT_LLM_URL", "ftp://user:hunter2@{host}/v1", PermanentError),
        ("FANOUT_LLM_URL", "http://user:hunter2@{host}/v1", PauseTask),
        ("FANOUT_LLM_URL", "http://{host}/wrong?key=hunter2", PauseTask),
        ("FANOUT_LLM_TIMEOUT", "hunter2", PermanentError),
    ],
)
def test_errors_and_logs_name_the_setting_and_show_no_secret(llm, monkeypatch, caplog, name, value, kind):
    caplog.set_level(logging.INFO)
    monkeypatch.setenv(name, value.format(host=llm.url.split("/")[2]))
    error = failure(kind, "FANOUT_LLM_" if "user:" in value else name)
    shown = "".join(traceback.format_exception(error)) + caplog.text
    assert "hunter2" not in shown
    assert b64encode(b"user:hunter2").decode() not in shown

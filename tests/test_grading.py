"""Errors are graded from what real clients raise against a local server."""

import asyncio
import errno
import json
import socket
import struct
import subprocess
import sys
import zlib
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from types import SimpleNamespace
from urllib.error import URLError

import httpx
import pytest
import requests
from hypothesis import given, settings
from hypothesis import strategies as st

from fanout_core.model.errors import DatabaseUnavailable, PauseTask, PermanentError, RetryLater, TimedOut
from fanout_core.model.grading import MAX_RETRY_AFTER, Grade, grade
from tests.support.clients import CLIENTS, raised_by, refusing_server

EVENTS = {"Content-Type": "text/event-stream"}

# The clients warn about their own code.
pytestmark = pytest.mark.filterwarnings("ignore:Inheritance class", "ignore:.*ReadOnly. qualifier")


@pytest.fixture(scope="module")
def refusal():
    with refusing_server() as server:
        yield server.refusal


def case(client, *values):
    """LiteLLM's and Gemini's clients take seconds to import, in each test process."""
    return pytest.param(client, *values, marks=[pytest.mark.slow] * client.startswith(("litellm", "gemini")))


PLAIN = [case(name) for name in CLIENTS if not name.endswith("stream")]


def caused_by(cause, error):
    error.__cause__ = cause
    return error


def openai_error(code, message="no", type=None):
    return {"error": {"message": message, "type": type or code, "param": None, "code": code}}


def anthropic_error(type, message="no", **more):
    return {"type": "error", "error": {"type": type, "message": message, **more}}


def google_quota(name):
    details = [
        {"@type": "type.googleapis.com/google.rpc.QuotaFailure", "violations": [{"quotaId": name}]},
        {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "12.5s"},
    ]
    return {"error": {"code": 429, "message": "no", "status": "RESOURCE_EXHAUSTED", "details": details}}


def event(data, name=None):
    return ((f"event: {name}\n" if name else "") + f"data: {json.dumps(data)}\n\n").encode()


def aws_event(exception):
    fields = {":message-type": "exception", ":exception-type": exception, ":content-type": "application/json"}
    headers = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack("!BH", 7, len(value)) + value.encode()
        for name, value in fields.items()
    )
    payload = b'{"message": "no"}'
    lengths = struct.pack("!II", 16 + len(headers) + len(payload), len(headers))
    message = lengths + struct.pack("!I", zlib.crc32(lengths)) + headers + payload
    return message + struct.pack("!I", zlib.crc32(message))


@pytest.mark.parametrize("client", PLAIN)
def test_4xx_is_permanent_except_for_timeouts_and_rates(refusal, client):
    expected = dict.fromkeys((400, 401, 403, 404, 422), "permanent") | {425: "other", 429: "throttled"}
    for status, kind in (expected | dict.fromkeys((408, 500, 503), "outage")).items():
        assert grade(refusal(client, status)) == Grade(kind, status)
    assert grade(refusal(client, 529, body=anthropic_error("overloaded_error"))).kind == "outage"


@pytest.mark.parametrize("client", PLAIN)
def test_402_and_409_depend_on_the_client(refusal, client):
    is_llm_sdk = client.startswith(("openai", "anthropic", "litellm"))
    kinds = [grade(refusal(client, status)).kind for status in (402, 409)]
    spent = "outage" if is_llm_sdk or client.startswith("gemini") else "permanent"
    assert kinds == [spent, "other" if is_llm_sdk else "permanent"]


@pytest.mark.parametrize("client", PLAIN)
def test_headers_are_read_directly_and_through_wrappers(refusal, client):
    for status, headers, expected in [
        (429, {"Retry-After": "7"}, Grade("throttled", 429, 7)),
        (503, {"Retry-After": "7", "retry-after-ms": "250"}, Grade("outage", 503, 0.25)),
        (400, {"x-should-retry": "true"}, Grade("other", 400)),
        (500, {"x-should-retry": "true"}, Grade("outage", 500)),
        (500, {"x-should-retry": "false"}, Grade("permanent", 500)),
        (429, {"x-should-retry": "false"}, Grade("throttled", 429)),
    ]:
        error = refusal(client, status, headers)
        wrapped = caused_by(caused_by(error, ValueError()), RuntimeError())
        assert grade(error) == grade(wrapped) == grade(ExceptionGroup("", [wrapped])) == expected


@pytest.mark.parametrize("client", PLAIN)
def test_a_call_with_no_whole_answer_is_an_outage(refusal, client):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        errors = [raised_by(client, not_listening.getsockname()[1])]
    errors += [refusal(client, "hang up"), refusal(client, "silence"), refusal(client, 200, {"Content-Length": 999})]
    for error in errors:
        assert grade(error).kind == grade(caused_by(error, RuntimeError())).kind == "outage", repr(error)


OPENAI = ("openai", "litellm openai", "httpx", "requests")
ANTHROPIC = ("anthropic", "litellm anthropic", "httpx")
GEMINI = ("gemini", "gemini async", "litellm gemini", "requests")
SPEND_LIMIT = anthropic_error("rate_limit_error", details={"error_code": "enforced_spend_limit_reached"})
BODIES = [
    (OPENAI, 429, openai_error("rate_limit_exceeded", type="tokens"), "throttled", None),
    (OPENAI, 429, openai_error("insufficient_quota"), "outage", None),
    (OPENAI, 429, openai_error("project_spend_limit_exceeded"), "outage", None),
    (OPENAI, 429, openai_error("rate_limit_exceeded", "Request too large for m", "tokens"), "other", None),
    (OPENAI, 400, openai_error("context_length_exceeded", type="invalid_request_error"), "permanent", None),
    (OPENAI, 400, openai_error("400", type="budget_exceeded"), "outage", None),
    (ANTHROPIC, 429, anthropic_error("rate_limit_error"), "throttled", None),
    (ANTHROPIC, 429, SPEND_LIMIT, "outage", None),
    (ANTHROPIC, 402, anthropic_error("billing_error"), "outage", None),
    (ANTHROPIC, 400, anthropic_error("invalid_request_error", "Your credit balance is too low to"), "outage", None),
    (ANTHROPIC, 400, anthropic_error("invalid_request_error", "prompt is too long"), "permanent", None),
    (GEMINI, 429, google_quota("GenerateRequestsPerMinutePerProjectPerModel"), "throttled", 12.5),
    (GEMINI, 429, google_quota("GenerateRequestsPerDayPerProjectPerModel"), "outage", 12.5),
]


@pytest.mark.parametrize(
    ("client", "status", "body", "kind", "wait"),
    [case(client, *rest) for clients, *rest in BODIES for client in clients],
)
def test_the_body_tells_a_spent_quota_from_a_throttle(refusal, client, status, body, kind, wait):
    assert grade(refusal(client, status, body=body)) == Grade(kind, status, wait)


def test_a_spent_quota_is_an_outage_though_the_client_is_told_not_to_retry(refusal):
    assert (
        grade(refusal("anthropic", 402, {"x-should-retry": "false"}, anthropic_error("billing_error"))).kind == "outage"
    )


def test_aws_codes_count_for_more_than_the_status(refusal):
    from botocore.retries.standard import ThrottledRetryableChecker, TransientRetryableChecker

    cases = dict.fromkeys(TransientRetryableChecker._TRANSIENT_ERROR_CODES, (400, "outage"))
    cases |= dict.fromkeys(ThrottledRetryableChecker._THROTTLED_ERROR_CODES, (400, "throttled"))
    cases |= {"SlowDown": (503, "throttled"), "ModelNotReadyException": (429, "outage")}
    cases |= {"ServiceQuotaExceededException": (400, "outage"), "ValidationException": (400, "permanent")}
    cases |= {"ExpiredTokenException": (403, "other"), "AccessDeniedException": (403, "permanent")}
    for code, (status, kind) in cases.items():
        error = refusal("botocore", status, {"x-amzn-ErrorType": code, "x-amz-retry-after": "1500"}, {"message": "no"})
        assert grade(error) == Grade(kind, status, 1.5), code


@pytest.mark.parametrize(
    ("client", "body", "kind"),
    [
        ("anthropic", event(anthropic_error("overloaded_error"), "error"), "outage"),
        ("anthropic", event(anthropic_error("rate_limit_error"), "error"), "throttled"),
        ("anthropic", event(anthropic_error("unheard_of"), "error"), "other"),
        ("openai", event(openai_error(None, type="server_error"), "error"), "outage"),
        ("openai", event(openai_error("rate_limit_exceeded"), "error"), "throttled"),
        ("openai", event(openai_error("insufficient_quota"), "error"), "outage"),
        case("gemini", event({"error": {"code": 503, "message": "no", "status": "UNAVAILABLE"}}), "outage"),
        case("gemini", event(google_quota("PerMinute")), "throttled"),
        ("botocore", aws_event("throttlingException"), "throttled"),
        ("botocore", aws_event("serviceUnavailableException"), "outage"),
        ("botocore", aws_event("modelStreamErrorException"), "other"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_inside_a_stream_is_graded_by_its_code(refusal, client, body, kind):
    assert grade(refusal(f"{client} stream", 200, EVENTS, body)).kind == kind


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after": "1.5"}, 1.5),
        ({"Retry-After": "0"}, 0),
        ({"Retry-After": "-3"}, 0),
        ({"Retry-After": "9" * 400}, MAX_RETRY_AFTER),
        ({"Retry-After": "nan"}, None),
        ({"Retry-After": "soon"}, None),
        ({"Retry-After": ""}, None),
        ({"Retry-After": "Sun, 06 Nov 1994 08:49:37 GMT"}, 0),
        ({"Retry-After": "Fri, 31 Dec 9999 23:59:59 GMT"}, MAX_RETRY_AFTER),
        ({"Retry-After": "1", "retry-after-ms": "nan"}, 1),
    ],
)
def test_retry_after_values(refusal, headers, seconds):
    assert grade(refusal("httpx", 503, headers)).retry_after == seconds


@pytest.mark.parametrize("spell", [lambda moment: format_datetime(moment, usegmt=True), datetime.ctime])
def test_a_date_gives_the_time_until_then(refusal, spell):
    due = datetime.now(UTC).replace(microsecond=0) + timedelta(hours=2)
    error = refusal("httpx", 429, {"Retry-After": spell(due)})
    before, seconds, after = datetime.now(UTC), grade(error).retry_after, datetime.now(UTC)
    assert after >= due - timedelta(seconds=seconds) >= before


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (PermanentError("no"), "permanent"),
        (FileNotFoundError(), "permanent"),
        (KeyError(), "permanent"),
        (ValueError(), "other"),
        (TimedOut(), "outage"),
        (URLError(socket.gaierror(socket.EAI_AGAIN, "no")), "outage"),
        (URLError("unknown url type"), "other"),
        (OSError(errno.EHOSTUNREACH, "no"), "outage"),
        (OSError(errno.ENOSPC, "no"), "other"),
        (httpx.UnsupportedProtocol("no"), "other"),
        (requests.exceptions.MissingSchema(), "other"),
        (caused_by(FileNotFoundError(), ConnectionError()), "outage"),
        (caused_by(KeyError(), ValueError()), "other"),
        (caused_by(ConnectionError(), PermanentError()), "permanent"),
        (caused_by(TimeoutError(), DatabaseUnavailable()), "other"),
    ],
    ids=repr,
)
def test_types_count_on_the_error_itself(error, kind):
    assert grade(error, (LookupError,)) == Grade(kind)


def test_a_status_counts_through_causes_but_not_context_or_steering(refusal):
    missing = refusal("httpx", 404)
    unrelated = OSError()
    unrelated.__context__ = missing
    assert grade(caused_by(missing, RuntimeError())) == Grade("permanent", 404)
    for error in (unrelated, caused_by(missing, RetryLater(1)), caused_by(missing, PauseTask("key"))):
        assert grade(error) == Grade("other")


def test_a_group_fails_by_its_first_error_and_waits_by_its_worst(refusal):
    bad, down = refusal("openai", 400), refusal("openai", 503)
    brief, long = (refusal("openai", 429, {"Retry-After": seconds}) for seconds in ("1", "9"))

    async def fail(error):
        raise error

    async def together(errors):
        async with asyncio.TaskGroup() as group:
            for error in errors:
                group.create_task(fail(error))

    for errors, expected in [
        ([bad, long], Grade("permanent", 400)),
        ([down, brief, ExceptionGroup("", [bad, long])], Grade("throttled", 429, 9)),
        ([ValueError(), bad, down], Grade("outage", 503)),
        ([ValueError(), bad], Grade("other")),
    ]:
        with pytest.raises(ExceptionGroup) as caught:
            asyncio.run(together(errors))
        assert grade(caught.value) == grade(caused_by(caught.value, RuntimeError())) == expected
    assert grade(ExceptionGroup("", [KeyError(), long]), (KeyError,)).kind == "permanent"
    assert grade(ExceptionGroup("", [long]), (ExceptionGroup,)).kind == "permanent"


def test_odd_exceptions_are_transient():
    class Touchy(Exception):
        def __getattr__(self, name):
            raise RuntimeError(name)

    loop, member = ValueError(), ValueError()
    odd = [Touchy(), caused_by(loop, loop), caused_by(ExceptionGroup("", [member] * 50), member), SystemExit(404)]
    for status in ("failed", True, 7, 4040, None, [404]):
        odd.append(Exception())
        odd[-1].status = odd[-1].response = status
    for error in odd:
        assert grade(error) == Grade("other")


KEYS = st.sampled_from(["error", "code", "message", "details", "violations", "quotaId", "retryDelay", "Retry-After", 1])
ODD = st.recursive(
    st.sampled_from([None, True, "", "soon", b"\xff{", '{"a":' * 5000, {}]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


@given(headers=ODD, body=ODD)
@settings(derandomize=True, deadline=None, database=None)
def test_odd_headers_and_bodies_leave_the_status_to_decide(headers, body):
    error = Exception()
    error.response, error.body = SimpleNamespace(status_code=429, headers=headers), body
    assert (grade(error).kind, grade(error).status) == ("throttled", 429)


def test_grading_imports_no_client():
    script = "import sys; from fanout_core.model.grading import grade; grade(OSError()); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"openai", "anthropic", "google.genai", "litellm", "botocore", "httpx", "requests", "aiohttp"} & {
        *modules
    }

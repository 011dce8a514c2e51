"""Answers whose status misleads, each raised by the real client against a local server."""

import asyncio
import json
import socket

import pytest
import requests
from pydantic import BaseModel
from urllib3 import Retry

from fanout_core.model.grading import grade
from fanout_core.model.response import HttpError
from tests.support import clients
from tests.support.clients import CLIENTS, MESSAGES, raised_by, refusing_server

pytestmark = pytest.mark.filterwarnings("ignore:Inheritance class", "ignore:.*ReadOnly. qualifier")


class Answer(BaseModel):
    text: str


def sdk(url):
    import openai

    return openai.OpenAI(base_url=url, api_key="test", max_retries=0)


def instructor(url, timeout):
    client = clients._client_library("instructor").from_openai(sdk(url))
    client.chat.completions.create(model="m", messages=list(MESSAGES), response_model=Answer, max_retries=1)


def pydantic_ai(*urls):
    agent = clients._client_library("pydantic_ai").Agent
    from openai import AsyncOpenAI
    from pydantic_ai.models.fallback import FallbackModel
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    sdks = [AsyncOpenAI(base_url=url, api_key="test", max_retries=0) for url in urls]
    models = [OpenAIChatModel("m", provider=OpenAIProvider(openai_client=each)) for each in sdks]
    asyncio.run(agent(FallbackModel(*models) if len(models) > 1 else models[0]).run("hello"))


def requests_with_retries(url, timeout):
    with requests.Session() as session:
        session.mount(url, requests.adapters.HTTPAdapter(max_retries=Retry(1, status_forcelist=[429, 503])))
        session.get(url)


@pytest.fixture(scope="module")
def server():
    with refusing_server() as server:
        yield server


@pytest.fixture
def refusal(server, monkeypatch):
    more = {
        "openai parse": lambda url, _: sdk(url).chat.completions.parse(
            model="m", messages=MESSAGES, response_format=Answer
        ),
        "instructor": instructor,
        "pydantic-ai": lambda url, _: pydantic_ai(url),
        "requests with retries": requests_with_retries,
    }
    for name, call in more.items():
        monkeypatch.setitem(CLIENTS, name, call)
    return server.refusal


def problem(message="no", **more):
    return {"error": {"message": message, **more}}


QWEN_TOKENS = "You exceeded your current quota. See https://help.aliyun.com/zh/model-studio/error-code#token-limit"
PREPAID = problem("Your prepayment credits are depleted. Go to AI Studio.", code=429, status="RESOURCE_EXHAUSTED")
ANSWERS = {
    "Qwen's tokens of a minute": ("openai", 429, problem(QWEN_TOKENS, code="insufficient_quota"), "throttled"),
    "Qwen's arrears": ("openai", 400, problem(code="Arrearage", type="Arrearage"), "spent"),
    "google-genai's 402": ("gemini", 402, problem(code=402), "spent"),
    "pydantic-ai's 402": ("pydantic-ai", 402, problem(), "spent"),
    "Kimi's quota": ("openai", 429, problem(type="exceeded_current_quota_error"), "spent"),
    "Gemini's prepayment": ("gemini", 429, PREPAID, "spent"),
    "Gemini's prepayment in a list": ("openai", 429, [PREPAID], "spent"),
    "OpenRouter's free day": ("openai", 429, problem("Rate limit exceeded: free-models-per-day. Add 10"), "spent"),
    "flex": ("openai", 429, problem("Resource unavailable", code="resource_unavailable"), "throttled"),
    "Groq's flex": ("openai", 498, problem(code="capacity_exceeded"), "throttled"),
    "Gemini's 499": ("gemini", 499, problem(code=499, status="CANCELLED"), "other"),
    "a lock": ("openai", 409, problem(), "other"),
    "requests' own retries": ("requests with retries", 429, problem(), "throttled"),
    "instructor's wrapper": ("instructor", 429, problem(), "throttled"),
}


@pytest.mark.parametrize(("client", "status", "body", "meaning"), ANSWERS.values(), ids=ANSWERS)
def test_an_answer_means_the_same_from_its_client_and_raw(refusal, client, status, body, meaning):
    for error in (refusal(client, status, body=body), HttpError(status, {}, json.dumps(body).encode())):
        found = grade(error)
        assert ("spent" if found.spent else found.kind, found.status) == (meaning, status)
        assert not found.spent or (found.kind, found.general) == ("outage", True)


@pytest.mark.parametrize(
    ("client", "ending", "name"),
    [
        ("openai parse", "length", "LengthFinishReasonError"),
        ("openai parse", "content_filter", "ContentFilterFinishReasonError"),
        ("instructor", "length", "IncompleteOutputException"),
    ],
)
def test_an_answer_that_was_cut_off_or_filtered_is_not_paid_for_again(refusal, client, ending, name):
    choice = {"index": 0, "finish_reason": ending, "message": {"role": "assistant", "content": "{"}}
    error = refusal(client, 200, body={"id": "1", "object": "chat.completion", "model": "m", "choices": [choice]})
    assert (type(error).__name__, grade(error).kind) == (name, "permanent")


@pytest.mark.slow
def test_litellms_own_budget_is_spent_credit(refusal, monkeypatch):
    litellm = clients._client_library("litellm")
    monkeypatch.setattr(litellm, "max_budget", 1)
    monkeypatch.setattr(litellm, "_current_cost", 2)
    error = refusal("litellm openai", 200)
    assert (type(error).__name__, grade(error).kind, grade(error).spent) == ("BudgetExceededError", "outage", True)


def test_one_models_400_does_not_hide_anothers_429(server):
    with refusing_server() as second:
        server.answer, second.answer = (400, {}, problem()), (429, {}, problem())
        with pytest.raises(ExceptionGroup) as caught:
            pydantic_ai(*(f"http://127.0.0.1:{each.server_port}" for each in (server, second)))
    assert grade(caught.value).kind == "throttled"


@pytest.mark.slow
@pytest.mark.parametrize("operation", ["ls", "cat_file", "info"])
def test_expired_credentials_on_s3_are_tried_again(server, monkeypatch, operation):
    import s3fs

    monkeypatch.setattr(clients.Refuser, "do_HEAD", lambda handler: handler.send_error(400), raising=False)
    expired = b"<Error><Code>ExpiredToken</Code><Message>The provided token has expired.</Message></Error>"
    server.answer = 400, {"Content-Type": "application/xml"}, expired
    files = s3fs.S3FileSystem(
        key="test",
        secret="test",
        endpoint_url=f"http://127.0.0.1:{server.server_port}",
        client_kwargs={"region_name": "us-east-1"},
        config_kwargs={"retries": {"total_max_attempts": 1}},
        skip_instance_cache=True,
    )
    with pytest.raises(OSError) as caught:
        getattr(files, operation)("bucket/a.txt")
    assert grade(caught.value).kind == "other"


@pytest.mark.parametrize("client", ["httpx", "requests", "urllib", "aiohttp", "openai", "anthropic", "botocore"])
def test_no_request_causes_a_refused_connection_or_a_503_but_one_may_cause_a_500_or_a_timeout(refusal, client):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        assert grade(raised_by(client, not_listening.getsockname()[1])).general
    expected = {502: True, 503: True, 529: True, 500: False, 504: False, "hang up": False, "silence": False}
    assert {status: grade(refusal(client, status)).general for status in expected} == expected


def test_a_raw_answer_reads_as_one_short_line():
    error = HttpError(503, {"Retry-After": "7"}, json.dumps(problem("down\nfor now")).encode())
    assert (str(error), grade(error).retry_after) == ("HTTP 503: down for now", 7)
    assert len(str(HttpError(502, {}, b"<html>\xff" * 10**5))) < 400
    assert str(HttpError(500, {}, b"")) == "HTTP 500"

"""A local stand-in for an OpenAI-compatible endpoint. It refuses what the real API refuses, in the same shape.

with MockLLM(rate=10) as llm:       # answers 429 past 10 requests in any second
    llm.script.append(refusal(500))  # the next valid request gets this instead of an answer
    ...                              # give workers llm.environment, then read llm.requests
"""

import json
import math
import re
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field, replace
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_ARGUMENTS = {
    "model",
    "messages",
    "response_format",
    "temperature",
    "max_tokens",
    "max_completion_tokens",
    "enable_thinking",
}


@dataclass
class Reply:
    """What to send. `drip` sends blank lines until the mock closes, and `hang` sends nothing at all."""

    status: int = 200
    body: object = None
    headers: dict = field(default_factory=dict)
    drip: bool = False
    hang: bool = False


@dataclass
class Request:
    """One request as it arrived. `time` is from time.monotonic(), and `running` counts this one too."""

    time: float
    path: str
    headers: Message
    body: object
    running: int
    status: int = 0


def refusal(status, message="refused", *, kind="invalid_request_error", code=None, retry_after=None):
    """An error in the API's shape."""
    headers = {} if retry_after is None else {"Retry-After": str(retry_after)}
    return Reply(status, {"error": {"message": message, "type": kind, "param": None, "code": code}}, headers)


def completion(content, *, finish_reason="stop", declined=None, tokens=(4000, 200)):
    """A chat completion in the API's shape. `tokens` are those read and those written."""
    message = {"role": "assistant", "content": content, "refusal": declined}
    choice = {"index": 0, "message": message, "finish_reason": finish_reason, "logprobs": None}
    envelope = {"id": "chatcmpl-1", "object": "chat.completion", "created": int(time.time()), "model": "mock"}
    usage = {"prompt_tokens": tokens[0], "completion_tokens": tokens[1], "total_tokens": sum(tokens)}
    return Reply(200, {**envelope, "choices": [choice], "usage": usage})


class MockLLM:
    """Gives each field the rest of the document's line that starts with `name:`, or null.

    `rate` is requests in any `window` seconds; `seconds` is how long an answer takes. `rule` may be set to a function
    of a request's body, which gives a Reply, or None for the usual one.
    """

    def __init__(self, *, key="sk-mock-0123456789", model="mock", rate=None, window=1.0, seconds=0.0):
        self.key, self.model, self.rate, self.window, self.seconds = key, model, rate, window, seconds
        self.requests = []
        self.script = deque()
        self.rule = lambda body: None
        self.closing = threading.Event()
        self._admitted = deque()
        self._running = 0
        self._lock = threading.Lock()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.mock = self
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"

    @property
    def environment(self):
        """The variables that point `extract_documents` at this mock."""
        return {"FANOUT_LLM_URL": self.url, "FANOUT_LLM_API_KEY": self.key, "FANOUT_LLM_MODEL": self.model}

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()

    def answer(self, path, headers, body):
        with self._lock:
            self._running += 1
            request = Request(time.monotonic(), path, headers, body, self._running)
            self.requests.append(request)
            reply = self._invalid(request) or self._over_rate(request.time)
            reply = reply or (self.script.popleft() if self.script else self.rule(body) or extract(body))
            request.status = reply.status
            if isinstance(reply.body, dict) and "model" in reply.body:
                reply = replace(reply, body=reply.body | {"model": self.model})
        if reply.status == 200:
            self.closing.wait(self.seconds)
        with self._lock:
            self._running -= 1
        return reply

    def _invalid(self, request):
        if request.path.partition("?")[0] != "/v1/chat/completions":
            return refusal(404, f"nothing is served at {request.path}")
        given = request.headers.get("Authorization", "")
        if self.key and given != f"Bearer {self.key}":
            return refusal(401, f"this key is not known: {given.removeprefix('Bearer ')}", code="invalid_api_key")
        if request.headers.get_content_type() != "application/json" or not isinstance(request.body, dict):
            return refusal(400, "the body must be a JSON object")
        if fault := _fault(request.body):
            return refusal(400, fault)
        if request.body["model"] != self.model:
            return refusal(404, f"no model is called {request.body['model']}", code="model_not_found")
        return None

    def _over_rate(self, now):
        while self._admitted and self._admitted[0] <= now - self.window:
            self._admitted.popleft()
        if self.rate is not None and len(self._admitted) >= self.rate:
            wait = math.ceil(self._admitted[0] + self.window - now)
            return refusal(429, "too many requests", kind="requests", code="rate_limit_exceeded", retry_after=wait)
        self._admitted.append(now)
        return None


def _fault(body):
    """What the API would object to in this body, if anything."""
    if unknown := set(body) - _ARGUMENTS:
        return f"unknown arguments: {sorted(unknown)}"
    if not isinstance(body.get("model"), str) or not body.get("messages"):
        return "model and messages are required"
    for message in body["messages"]:
        if message.get("role") not in ("system", "developer", "user", "assistant"):
            return "a message has an unknown role"
        if not isinstance(message.get("content"), str):
            return "a message has no content"
    if "response_format" not in body:
        return None
    if body["response_format"] == {"type": "json_object"}:
        return None if "json" in str(body["messages"]).lower() else "the messages must contain the word JSON"
    wanted = body["response_format"].get("json_schema", {})
    if body["response_format"].get("type") != "json_schema" or not re.fullmatch(r"[\w-]{1,64}", wanted.get("name", "")):
        return "response_format needs a json_schema with a name"
    schema = wanted.get("schema", {})
    properties = schema.get("properties", {})
    if schema.get("type") != "object" or not all("type" in value for value in properties.values()):
        return "the schema must be an object, and each property needs a type"
    if wanted.get("strict") and not _closed(schema):
        return "a strict schema requires every property and allows no others"
    return None


def _closed(schema):
    properties = schema.get("properties", {})
    closed = schema.get("additionalProperties") is False and sorted(schema.get("required", [])) == sorted(properties)
    return schema["type"] != "object" or (closed and all(map(_closed, properties.values())))


def extract(body, **options):
    """The usual answer. A quotation, if the schema asks for one, is the whole line."""
    wanted = body.get("response_format", {}).get("json_schema", {}).get("schema", {}).get("properties", {})
    answer = {}
    for name, schema in wanted.items():
        line = re.search(rf"^{re.escape(name)}: (.*)", body["messages"][-1]["content"], re.IGNORECASE | re.MULTILINE)
        value = line and line[1]
        answer[name] = {"quote": line and line[0], "value": value} if schema["type"] == "object" else value
    return completion(json.dumps(answer), **options)


class _Server(ThreadingHTTPServer):
    # The default of 5 would delay a burst of connections, and so blur the recorded times.
    request_queue_size = 256


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        mock = self.server.mock
        try:
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))))
        except ValueError:
            body = None
        reply = mock.answer(self.path, self.headers, body)
        if reply.hang:
            mock.closing.wait()
            return
        with suppress(ConnectionError):
            self.send_response(reply.status)
            for name, value in {"Content-Type": "application/json", **reply.headers}.items():
                self.send_header(name, value)
            self.end_headers()
            while reply.drip and not mock.closing.wait(0.02):
                self.wfile.write(b"\n")
            self.wfile.write(reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode())

    def log_message(self, *args):
        pass

"""A local server that speaks OpenAI's, Anthropic's and Google's protocols, and keeps a bill.

Every answer is new: `{"n": 7, "prompt": "..."}`, where `n` counts the answers so far.
"""

import json
import threading
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2

from fanout_core.testing.answers import respond

KEY = "dummy-0123456789abcdef"
MODEL = "house-model"
PRICES = {MODEL: {"input": 2, "cached_input": "0.5", "output": 10}}
# Each answer reads 1,000 tokens, 400 of them cached, and writes 200, 150 of them reasoning.
TOKENS, PRICE = 1200, Decimal("0.0034")
_USAGE = {
    "completions": {
        "prompt_tokens": 1000,
        "completion_tokens": 200,
        "total_tokens": 1200,
        "prompt_tokens_details": {"cached_tokens": 400},
        "completion_tokens_details": {"reasoning_tokens": 150},
    },
    "responses": {
        "input_tokens": 1000,
        "output_tokens": 200,
        "total_tokens": 1200,
        "input_tokens_details": {"cached_tokens": 400},
        "output_tokens_details": {"reasoning_tokens": 150},
    },
    "messages": {"input_tokens": 600, "cache_read_input_tokens": 400, "output_tokens": 200},
    "Content": {
        "promptTokenCount": 1000,
        "cachedContentTokenCount": 400,
        "candidatesTokenCount": 50,
        "thoughtsTokenCount": 150,
        "totalTokenCount": 1200,
    },
}


@dataclass
class Asked:
    """One request. `answer` is None unless it was answered, and so billed."""

    path: str
    headers: Message
    body: object
    prompt: str
    answer: object = None


class Cut:
    """In place of an answer: send the first half of one, and hang up or, if `politely`, end it there."""

    def __init__(self, politely):
        self.politely = politely


def refusal(status, message="refused", code=None, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return httpx2.Response(status, headers=headers, json={"error": {"message": message, "code": code}})


def prompt_in(value):
    """The last string in a body that starts with "Q:"."""
    if isinstance(value, str):
        return value if value.startswith("Q:") else ""
    members = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else []
    return next(filter(None, map(prompt_in, reversed(members))), "")


class Vendor:
    """Set `instead` to a function of an Asked. What it returns, unless None, is the answer, a refusal or a Cut."""

    def __init__(self):
        self.asked, self.instead, self.most_at_once = [], lambda asked: None, 0
        self._lock, self._answers, self._running = threading.Lock(), 0, 0
        vendor = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def do_POST(self):
                content = self.rfile.read(int(self.headers.get("content-length", 0)))
                is_json = "json" in self.headers.get("content-type", "") and content
                response, cut = vendor._answer(self.path, self.headers, json.loads(content) if is_json else content)
                sent = response.content[: len(response.content) // 2] if cut else response.content
                with suppress(OSError):
                    self.send_response(response.status_code)
                    length = {"content-length": len(sent if cut and cut.politely else response.content)}
                    for name, value in (dict(response.headers) | length).items():
                        self.send_header(name, value)
                    self.end_headers()
                    self.wfile.write(sent)
                self.close_connection = bool(cut)

            do_GET = do_POST

            def log_message(self, *arguments):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 1000

        self._server = Server(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def answered(self):
        return [asked for asked in self.asked if asked.answer is not None]

    @property
    def bill(self):
        return {"usd": PRICE * len(self.answered), "tokens": TOKENS * len(self.answered)}

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def _answer(self, path, headers, body):
        asked, path = Asked(path, headers, body, prompt_in(body)), path.partition("?")[0]
        with self._lock:
            self.asked.append(asked)
            self._running += 1
            self.most_at_once = max(self.most_at_once, self._running)
        try:
            given = self.instead(asked)
        finally:
            with self._lock:
                self._running -= 1
                self._answers += 1
                number = self._answers
        if isinstance(given, httpx2.Response):
            return given, None
        cut = given if isinstance(given, Cut) else None
        answer = {"n": number, "prompt": asked.prompt} if given is None or cut else given
        usage = next((usage for ending, usage in _USAGE.items() if path.endswith(ending)), None)
        response = respond(path, body, answer, usage)
        response.headers.update({"x-request-id": f"req_{number}", "set-cookie": "session=crumbs0123456789"})
        asked.answer = None if cut else answer
        return response, cut

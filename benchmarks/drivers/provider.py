"""A mock provider on a loopback port: `python -m benchmarks.drivers.provider PORT BEHAVIOUR`.

GET /call/N/TOKENS makes call N, and so does a chat completion whose message is N and then a word for each token.
GET /log tells what became of every call, and GET /served counts those that were accepted.

It speaks just enough HTTP for these, because a web framework would take much of a core from the workers
that are being measured.
"""

import asyncio
import json
import math
import random
import sys
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from benchmarks.drivers.protocol import READY, say

# Thousands of calls connect at one instant. The kernel may allow fewer.
BACKLOG = 65_535


@dataclass
class Behaviour:
    """How the provider answers. Refusals come at once."""

    seconds: float  # How long a served call takes,
    spread: float = 0  # give or take this many seconds.
    error_share: float = 0  # Of the calls, picked at random, that get a 500.
    bad: list[int] = field(default_factory=list)  # Items that always get a 500.
    outage_after: int | None = None  # Once this many calls have been served, all get a 503 for `outage_seconds`.
    outage_seconds: float = 0
    allowance: int | None = None  # Calls served in any one second. The others get a 429.
    hints: bool = False  # Whether a 429 has `retry-after-ms`.
    # Limits that refill steadily, and save up at most `burst_seconds` of themselves. Only served calls count.
    requests_a_minute: float = math.inf
    tokens_a_minute: float = math.inf
    burst_seconds: float = 1


class Provider:
    def __init__(self, behaviour: Behaviour) -> None:
        self._behaviour = behaviour
        self._calls: list[tuple[float, int, int]] = []
        self._latest: deque[float] = deque(maxlen=behaviour.allowance or 0)
        self._served = self._in_flight = self._most_in_flight = 0
        self._down_until = 0.0
        self._answers: list[tuple[float, int]] = []
        self._abandoned: list[int] = []
        self._full_at = [0.0, 0.0]  # When the limits on requests and on tokens will have refilled.
        self._random = random.Random(0)

    def take(self, path: str, body: bytes, transport: asyncio.WriteTransport) -> None:
        if path == "/log":
            log = {"calls": self._calls, "answers": self._answers, "abandoned": self._abandoned}
            _reply(transport, 200, log | {"most_in_flight": self._most_in_flight})
            return
        if path == "/served":
            _reply(transport, 200, self._served)
            return
        n, tokens, answer = _chat(body) if body else _plain(path)
        now = time.monotonic()
        status, header = self._answer(n, tokens, now)
        self._calls.append((now, n, status))
        if status != 200:
            _reply(transport, status, {}, header)
            return
        self._in_flight += 1
        self._most_in_flight = max(self._most_in_flight, self._in_flight)
        seconds = self._behaviour.seconds + self._behaviour.spread * self._random.uniform(-1, 1)
        asyncio.get_running_loop().call_later(seconds, self._serve, n, answer, transport)

    def _serve(self, n: int, answer: object, transport: asyncio.WriteTransport) -> None:
        self._in_flight -= 1
        self._answers.append((time.monotonic(), n))
        if transport.is_closing():
            self._abandoned.append(n)
        else:
            _reply(transport, 200, answer)

    def _answer(self, n: int, tokens: int, now: float) -> tuple[int, str]:
        behaviour = self._behaviour
        if now < self._down_until:
            return 503, ""
        if n in behaviour.bad or self._random.random() < behaviour.error_share:
            return 500, ""
        refills = (60 / behaviour.requests_a_minute, 60 * tokens / behaviour.tokens_a_minute)
        full_at = [max(now, at) + seconds for at, seconds in zip(self._full_at, refills, strict=True)]
        wait = max(full_at) - now - behaviour.burst_seconds
        if len(self._latest) == behaviour.allowance:
            wait = max(wait, self._latest[0] + 1 - now)
        if wait > 0:
            return 429, f"retry-after-ms: {math.ceil(wait * 1000)}\r\n" if behaviour.hints else ""
        self._full_at = full_at
        self._latest.append(now)
        self._served += 1
        if self._served == behaviour.outage_after:
            self._down_until = now + behaviour.outage_seconds
        return 200, ""


class Connection(asyncio.Protocol):
    def __init__(self, provider: Provider) -> None:
        self._provider = provider
        self._request = b""

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._request += data
        head, ended, body = self._request.partition(b"\r\n\r\n")
        length = head.lower().partition(b"content-length:")[2].partition(b"\r")[0]
        if ended and len(body) >= int(length or 0):
            self._request = b""
            self._provider.take(head.split(maxsplit=2)[1].decode(), body, self._transport)


def _plain(path: str) -> tuple[int, int, object]:
    n, tokens = map(int, path.removeprefix("/call/").split("/"))
    return n, tokens, {"n": n}


def _chat(body: bytes) -> tuple[int, int, object]:
    asked = json.loads(body)
    text = asked["messages"][0]["content"]
    n, tokens = text.partition(" ")[0], text.count(" ")
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": n}}
    usage = {"prompt_tokens": tokens, "completion_tokens": 0, "total_tokens": tokens}
    head = {"id": f"chatcmpl-{n}", "object": "chat.completion", "created": 1, "model": asked["model"]}
    return int(n), tokens, head | {"choices": [choice], "usage": usage}


def _reply(transport: asyncio.WriteTransport, status: int, body: object, header: str = "") -> None:
    text = json.dumps(body)
    head = f"HTTP/1.1 {status} Mock\r\nContent-Type: application/json\r\nContent-Length: {len(text)}\r\n{header}"
    transport.write(f"{head}\r\n{text}".encode())


async def main(port: int, provider: Provider) -> None:
    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: Connection(provider), "127.0.0.1", port, backlog=BACKLOG)
    say(READY)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]), Provider(Behaviour(**json.loads(sys.argv[2])))))

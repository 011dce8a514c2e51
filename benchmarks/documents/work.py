"""What all four programs are given: the documents, the parser, the provider's client and limits, and a retry policy."""

import random
from html.parser import HTMLParser
from typing import Any

from benchmarks.drivers import chat
from benchmarks.drivers.protocol import option

REQUESTS_A_MINUTE = 14_400
TOKENS_A_MINUTE = 12_000_000
# The provider saves up 2 s of each limit. Calls reach it a little unevenly, so a client leaves a quarter of that.
BURST_SECONDS = 1.5
REQUESTS_AT_ONCE = REQUESTS_A_MINUTE / 60 * BURST_SECONDS
TOKENS_AT_ONCE = TOKENS_A_MINUTE / 60 * BURST_SECONDS
MEAN_TOKENS = 1_000
# For a limiter that cannot count tokens. Theirs is the limit that binds.
CALLS_A_SECOND = TOKENS_A_MINUTE / MEAN_TOKENS / 60

RATE, TOKENS = f"{REQUESTS_A_MINUTE}/minute", f"{TOKENS_A_MINUTE}/minute"

QUESTIONS = (0, 1)  # A document's two calls. The second follows the first.
WORKERS = 2
AT_ONCE = 500  # Documents for each worker. One alone can then use the whole of the provider's limits.

# Enough to outlast the outage. Delays are in seconds, and double from the first to the longest.
# That is also the longest gap between Fanout's probes of an outage.
RETRIES = 20
FIRST_DELAY = 0.5
LONGEST_DELAY = 3

Document = dict[str, Any]


class _Words(HTMLParser):
    count = 0

    def handle_data(self, data: str) -> None:
        self.count += len(data.split())


def length(n: int) -> int:
    """Return how many words document `n` has. Each is a token of each of its calls."""
    return random.Random(n).randint(MEAN_TOKENS // 2, MEAN_TOKENS * 3 // 2)


def parse(n: int) -> Document:
    """Make the HTML page that is document `n`, and count its words."""
    paragraphs, rest = divmod(length(n), 20)
    parser = _Words()
    parser.feed("".join(f'<p class="text">{"word " * words}</p>' for words in [*[20] * paragraphs, rest]))
    return {"n": n, "tokens": parser.count}


def call_number(n: int, question: int) -> int:
    """Return the number by which the provider knows a call. It is also the call's right answer."""
    return n * len(QUESTIONS) + question


def client() -> Any:
    return chat.client(option("provider"))


def async_client(http_client: Any = None) -> Any:
    return chat.async_client(option("provider"), http_client)


def ask(sdk: Any, document: Document, question: int) -> int:
    """Make a paid call. It raises the SDK's own error on any status but 200."""
    return chat.ask(sdk, call_number(document["n"], question), document["tokens"])


async def ask_async(sdk: Any, document: Document, question: int) -> int:
    return await chat.ask_async(sdk, call_number(document["n"], question), document["tokens"])

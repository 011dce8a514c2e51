"""The vendor behind the provider of a chaos run, and its bill."""

import random
import threading
import time
from dataclasses import dataclass

from tests.support.vendor import Vendor, refusal

REFUSED = 0.03  # The share of requests that get a 429.


@dataclass(slots=True)
class Charge:
    """One answer that the vendor sent. `number` is None if it was malformed. `asked` is (task, position, nth)."""

    asked: tuple
    run: int
    number: int | None


class BillingVendor(Vendor):
    """Requests say how long they take, and whether their first answer is malformed."""

    def __init__(self, seed):
        super().__init__()
        self._server.handle_error = lambda *_: None  # Its clients are killed in the middle of their requests.
        self.instead = self._decide
        self._rng = random.Random(f"vendor {seed}")
        self._spoilt = set()
        self._deciding = threading.Lock()

    def charges(self):
        return [
            Charge(
                tuple(map(int, each.prompt.removeprefix("Q:").split())),
                int(each.headers["x-run"]),
                each.answer["n"] if isinstance(each.answer, dict) else None,
            )
            for each in self.answered
        ]

    def _decide(self, asked):
        if self._rng.random() < REFUSED:
            return refusal(429)
        time.sleep(float(asked.headers["x-sleep"]))
        with self._deciding:
            if "x-bad" in asked.headers and asked.prompt not in self._spoilt:
                self._spoilt.add(asked.prompt)
                return "Sorry, this is not JSON."
        return None

"""A provider in the test's own process, whose errors have the shape of an HTTP client's."""

import threading
import time


class HttpError(Exception):
    def __init__(self, status, **headers):
        super().__init__(f"HTTP {status}")
        self.status_code = status
        self.headers = {name.replace("_", "-"): str(value) for name, value in headers.items()}


class Provider:
    """While `down` is set, every call raises it. With `rate`, it allows that many calls a second and saves up three."""

    def __init__(self, rate=None, header=True):
        self.rate, self.header, self.down = rate, header, None
        self.calls = []  # Each is its time, its key and its status.
        self._tokens, self._filled_at = 3, time.monotonic()
        self._lock = threading.Lock()

    def statuses(self, status):
        return [key for _, key, each in self.calls if each == status]

    def call(self, key, error=None):
        with self._lock:
            error = self.down or error or self._over_rate()
            self.calls.append((time.monotonic(), key, error.status_code if error else 200))
        if error:
            raise HttpError(error.status_code, **error.headers)

    def _over_rate(self):
        if self.rate is None:
            return None
        now = time.monotonic()
        self._tokens, self._filled_at = min(3, self._tokens + (now - self._filled_at) * self.rate), now
        if self._tokens < 1:
            wait = {"retry_after_ms": 1000 * (1 - self._tokens) / self.rate} if self.header else {}
            return HttpError(429, **wait)
        self._tokens -= 1
        return None

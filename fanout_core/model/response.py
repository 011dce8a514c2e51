"""The server's answer inside a client's exception. Exceptions are read by shape, so no client is imported."""

import json
import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

# Providers explain an error in far less, so a longer body is not worth parsing.
_MAX_BODY = 64 * 1024
_MAX_MESSAGE = 300
# LiteLLM's exceptions derive from OpenAI's.
_LLM_SDKS = {"openai", "anthropic", "groq", "pydantic_ai"}


@dataclass(frozen=True)
class Response:
    """`status` is 200 or None for an error that arrives inside a stream. `problem` is the body's error object."""

    status: int | None
    headers: Mapping[str, Any]
    problem: Mapping[str, Any]
    packages: frozenset[str]  # Where the exception's class and its bases come from.

    @property
    def from_llm_sdk(self) -> bool:
        return bool(self.packages & _LLM_SDKS)

    @property
    def codes(self) -> set[str]:
        """The provider's own names for the error, in lower case."""
        names = [self.problem.get(key) for key in ("code", "type", "Code")]
        names.append(_entry(self.problem.get("details"), "error_code"))
        return {name.lower() for name in names if isinstance(name, str)}

    @property
    def message(self) -> str:
        """OpenRouter has the reason of the provider behind it in `metadata.raw`."""
        parts = self.problem.get("message"), _entry(self.problem.get("metadata"), "raw")
        return ": ".join(part for part in parts if isinstance(part, str))

    @property
    def quotas(self) -> list[str]:
        """The names of the quotas that a Google API says were passed."""
        violations = [each for detail in self._details for each in _listed(_entry(detail, "violations"))]
        return [name for each in violations if isinstance(name := _entry(each, "quotaId"), str)]

    @property
    def wait(self) -> float | None:
        """The seconds that the server asks to wait, as it gave them: they may be negative or infinite."""
        hints: list[tuple[Any, Callable[[Any], float]]] = [
            (self.headers.get("retry-after-ms"), _milliseconds),
            (self.headers.get("x-amz-retry-after"), _milliseconds),
            (self.headers.get("retry-after"), float),
            (self.headers.get("retry-after"), _seconds_until),
            *((_entry(detail, "retryDelay"), _duration) for detail in self._details),
        ]
        for value, read in hints:
            with suppress(Exception):  # A value may be any text, or any object.
                if value is not None and not math.isnan(seconds := read(value)):
                    return seconds
        return None

    @property
    def _details(self) -> list[Any]:
        return _listed(self.problem.get("details"))


class HttpError(Exception):
    """A provider's raw answer, which is graded as it would be inside an LLM SDK's exception."""

    def __init__(self, status: int, headers: Mapping[str, str], body: bytes) -> None:
        super().__init__(status, headers, body)
        self.status, self.headers, self.body = status, headers, body
        self.response = Response(status, _headers(headers), _problem(body), frozenset(_LLM_SDKS))

    def __str__(self) -> str:
        message = self.response.message or self.body[:_MAX_BODY].decode(errors="replace")
        line = " ".join(message.split())
        return f"HTTP {self.status}: {line[:_MAX_MESSAGE]}" if line else f"HTTP {self.status}"

    def __repr__(self) -> str:
        return f"HttpError({str(self)!r})"


def response_in(error: BaseException) -> Response | None:
    """The answer that `error` itself holds, if any. It reads nothing from the network, and never raises."""
    if isinstance(error, HttpError):
        return error.response
    packages = frozenset(str(kind.__module__).partition(".")[0] for kind in type(error).__mro__)
    response = attribute(error, "response")
    if "botocore" in packages and isinstance(response, dict):
        about = response.get("ResponseMetadata")
        status, headers = _status(_entry(about, "HTTPStatusCode")), _headers(_entry(about, "HTTPHeaders"))
        # The answer to a HEAD has no body, so credentials that have expired show there as a bare 400.
        bare = status == 400 and str(attribute(error, "operation_name")).startswith("Head")
        return Response(
            status, headers, _problem({"Code": "ExpiredToken"} if bare else response.get("Error")), packages
        )

    # Most clients attach a response; the errors of urllib and aiohttp stand for one.
    statuses = [attribute(carrier, name) for carrier in (response, error) for name in ("status_code", "status")]
    if "google" in packages:  # In a stream the response says 200, and only the code tells what went wrong.
        statuses.insert(0, attribute(error, "code"))
    if "urllib3" in packages and (last := re.fullmatch(r"too many (\d+) error responses", str(error))):
        statuses.append(int(last[1]))  # All that is left of the answer once its own retries have run out.
    status = next(filter(None, map(_status, statuses)), None)
    if status is None and not ("openai" in packages and attribute(error, "body")):
        return None
    # LiteLLM makes up a response. It keeps the provider's headers apart, and quotes the body in its message.
    headers = _headers(
        attribute(error, "headers"), attribute(response, "headers"), attribute(error, "litellm_response_headers")
    )
    # `_content` is what httpx and requests have read already, whereas `content` could wait for the rest of a stream.
    bodies = [attribute(error, "body"), attribute(error, "details"), attribute(response, "_content")]
    bodies.append(attribute(error, "message") if "litellm" in packages else None)
    return Response(status, headers, next(filter(None, map(_problem, bodies)), {}), packages)


def attribute(owner: object, name: str) -> Any:
    try:
        return getattr(owner, name, None)
    except Exception:  # A property can raise anything.
        return None


def _status(value: object) -> int | None:
    return int(value) if isinstance(value, int) and 100 <= value < 600 else None


def _headers(*sources: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for source in sources:
        with suppress(Exception):  # It may be any object.
            found |= {name.lower(): value for name, value in source.items()}
    return found


def _problem(body: Any) -> dict[str, Any]:
    """The error object of a body, which may be parsed already, or be JSON with other text around it."""
    if isinstance(body, bytes | str):
        text = body[:_MAX_BODY].decode(errors="replace") if isinstance(body, bytes) else body[:_MAX_BODY]
        with suppress(ValueError, RecursionError):
            body = json.JSONDecoder().raw_decode(text, text.index("{"))[0]
    if isinstance(body, list) and body:  # Gemini's endpoint for OpenAI's clients.
        body = body[0]
    return next((each for each in (_entry(body, "error"), body) if isinstance(each, dict)), {})


def _entry(container: object, key: str) -> Any:
    return container.get(key) if isinstance(container, dict) else None


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _milliseconds(value: str) -> float:
    return float(value) / 1000


def _duration(value: str) -> float:
    return float(value.removesuffix("s"))


def _seconds_until(http_date: str) -> float:
    moment = parsedate_to_datetime(http_date)
    # HTTP dates are in UTC even in the one form that names no zone.
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - datetime.now(UTC)).total_seconds()

"""Whether an error is worth a retry, whose fault it is, and when to try again."""

import errno
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Literal
from urllib.error import URLError

from fanout_core.model.errors import FanoutError, PauseTask, PermanentError, RetryLater
from fanout_core.model.response import Response, attribute, response_in

Kind = Literal["permanent", "throttled", "outage", "other"]

# Seconds. Quotas renew daily at the slowest, so a longer wait is a server's mistake and must not park an item for good.
MAX_RETRY_AFTER = 24 * 3600.0
# Far more `raise ... from` layers than real code has; it also ends a chain that loops.
_MAX_CAUSES = 20
# Of a group's errors, these many are read. Calls that were made together mostly fail alike.
_MAX_MEMBERS = 100

# Classes, or their bases, that mean that no whole answer came. Few of them derive from the built-in ones.
_NO_ANSWER = {
    *("TimedOut", "TimeoutError", "ConnectionError", "gaierror", "SSLEOFError", "IncompleteRead"),
    *("TimeoutException", "NetworkError", "RemoteProtocolError", "ProxyError"),  # httpx
    *("Timeout", "ChunkedEncodingError"),  # requests
    *("ClientConnectionError", "ClientPayloadError"),  # aiohttp
    *("HTTPClientError", "IncompleteReadError"),  # botocore
    "APIConnectionError",  # OpenAI, Anthropic and LiteLLM
}
_NO_ROUTE = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH)

# A spent quota comes as a 429 or a 400, but neither a slower pace nor another item would fare better.
_SPENT_CODES = {
    *("insufficient_quota", "credit_balance_exhausted", "usage_limit_exceeded"),  # OpenAI
    *("project_spend_limit_exceeded", "organization_spend_limit_exceeded", "organization_usage_limit_exceeded"),
    *("billing_error", "enforced_spend_limit_reached", "contract_spend_limit_reached"),  # Anthropic
    "linked_organization_spend_limit_reached",
    "budget_exceeded",  # LiteLLM's proxy
    "servicequotaexceededexception",  # AWS
}
# Anthropic gives these no code of their own.
_SPENT_MESSAGES = ("Your credit balance is too low", "You have reached your specified")

# AWS's status says little: a throttle may be a 400 or a 503.
_AWS_CODES: dict[Kind, str] = {
    "throttled": """Throttling ThrottlingException ThrottledException RequestThrottled RequestThrottledException
        TooManyRequestsException ProvisionedThroughputExceededException TransactionInProgressException SlowDown
        RequestLimitExceeded BandwidthLimitExceeded LimitExceededException PriorRequestNotComplete
        EC2ThrottledException""",
    "outage": """RequestTimeout RequestTimeoutException IDPCommunicationError ModelNotReadyException
        ModelTimeoutException InternalServerException ServiceUnavailableException""",
    # A later run signs its request afresh, with renewed credentials.
    "other": "ModelStreamErrorException ExpiredToken ExpiredTokenException RequestExpired RequestTimeTooSkewed",
}
_AWS_KINDS = {code.lower(): kind for kind, codes in _AWS_CODES.items() for code in codes.split()}
# An error inside a stream has no status of its own.
_STREAM_KINDS: dict[str, Kind] = {
    "rate_limit_error": "throttled",
    "rate_limit_exceeded": "throttled",
    "overloaded_error": "outage",
    "api_error": "outage",
    "timeout_error": "outage",
    "server_error": "outage",
}


@dataclass(frozen=True)
class Grade:
    """What an error says about trying again. `retry_after` is in seconds, from 0 to MAX_RETRY_AFTER."""

    kind: Kind
    status: int | None = None
    retry_after: float | None = None


def grade(error: BaseException, permanent: tuple[type[BaseException], ...] = ()) -> Grade:
    """Grade `error`, with the types in `permanent` failing for good. RetryLater and PauseTask are "other".

    Types count on `error` itself, or on a group's first member, and not on causes: a refused connection can be caused
    by a missing socket file.
    """
    first = error
    while isinstance(first, BaseExceptionGroup) and not isinstance(first, permanent):
        first = first.exceptions[0]
    if isinstance(first, RetryLater | PauseTask):
        return Grade("other")
    found = _grade_chain(error)
    if isinstance(first, (PermanentError, FileNotFoundError, *permanent)):
        return replace(found, kind="permanent")
    return found


def may_be_bad_value(error: BaseException) -> bool:
    """Whether a value that the handler was given may have caused this error, as nothing else explains it."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if not isinstance(error, Exception) or isinstance(error, RetryLater | PauseTask):
        return False
    return _grade_chain(error) == Grade("other")


def _grade_chain(error: BaseException, *, groups: bool = True) -> Grade:
    """The first answer along the chain of causes decides. With none, a lost connection or a timeout does.

    `__context__` is not followed: an error raised while handling a 404 need have nothing to do with it.
    """
    found = Grade("other")
    for _ in range(_MAX_CAUSES):
        if isinstance(error, FanoutError):  # Trouble with Fanout's database is not the provider's.
            break
        if isinstance(error, BaseExceptionGroup) and groups:
            members = [_grade_chain(each, groups=False) for each in islice(_members(error), _MAX_MEMBERS)]
            return found if (worst := _worst(members)) == Grade("other") else worst
        if _got_no_answer(error):
            found = Grade("outage")
        if response := response_in(error):
            kind, wait = _kind_of(response), response.wait
            # A connection can break after a 200.
            kind = found.kind if kind == "other" and (response.status or 0) < 400 else kind
            return Grade(kind, response.status, None if wait is None else min(max(0.0, wait), MAX_RETRY_AFTER))
        cause = attribute(error, "reason" if isinstance(error, URLError) else "__cause__")
        if not isinstance(cause, BaseException):
            break
        error = cause
    return found


def _members(error: BaseException) -> Iterator[BaseException]:
    waiting = [error]
    while waiting:
        if isinstance(error := waiting.pop(), BaseExceptionGroup):
            waiting += reversed(error.exceptions)
        else:
            yield error


def _worst(members: list[Grade]) -> Grade:
    """The first error of a task group ended the others, so only it can fail the item. Any can speak of the provider."""
    if members[0].kind != "permanent":
        for kind in ("throttled", "outage"):
            if alike := [each for each in members if each.kind == kind]:
                return max(alike, key=lambda each: each.retry_after or 0)
    return members[0]


def _got_no_answer(error: BaseException) -> bool:
    if isinstance(error, OSError) and attribute(error, "errno") in _NO_ROUTE:
        return True
    return any(kind.__name__ in _NO_ANSWER for kind in type(error).__mro__)


def _kind_of(response: Response) -> Kind:
    status, codes = response.status or 0, response.codes
    # LiteLLM's exceptions derive from OpenAI's.
    from_llm_sdk = bool(response.packages & {"openai", "anthropic"})
    if _quota_is_spent(response) or (status == 402 and from_llm_sdk):
        return "outage"
    by_code = _AWS_KINDS if "botocore" in response.packages else _STREAM_KINDS if status < 400 else {}
    if known := codes & by_code.keys():
        return by_code[min(known)]
    if status < 400:
        return "other"
    if status == 429:
        # OpenAI says this of one request that is larger than a whole minute's tokens, which no pace would cure.
        return "other" if response.message.startswith("Request too large") else "throttled"
    advice = response.headers.get("x-should-retry")
    if advice == "false":
        return "permanent"
    if status >= 500 or status == 408:
        return "outage"
    # 425 is Too Early. To the LLM SDKs a 409 is a lock that timed out.
    return "other" if advice == "true" or status == 425 or (status == 409 and from_llm_sdk) else "permanent"


def _quota_is_spent(response: Response) -> bool:
    return (
        bool(response.codes & _SPENT_CODES)
        or response.message.startswith(_SPENT_MESSAGES)
        or any("PerDay" in name for name in response.quotas)
    )

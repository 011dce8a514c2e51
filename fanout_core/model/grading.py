"""Whether an error is worth a retry, whose fault it is, and when to try again."""

import errno
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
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
# Those that mean that the request never arrived.
_NO_CONNECTION = {
    *("ConnectionRefusedError", "gaierror", "ConnectError", "ConnectTimeout"),
    *("NewConnectionError", "ClientConnectorError", "EndpointConnectionError"),  # urllib3, aiohttp and botocore
}
# The answer was cut off or declined, and would be again. These are OpenAI's and instructor's.
_SAME_AGAIN = {"LengthFinishReasonError", "ContentFilterFinishReasonError", "IncompleteOutputException"}
_NO_ROUTE = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH)

# A spent quota comes as a 429 or a 400, but neither a slower pace nor another item would fare better.
_SPENT_CODES = {
    *("insufficient_quota", "credit_balance_exhausted", "usage_limit_exceeded"),  # OpenAI
    *("project_spend_limit_exceeded", "organization_spend_limit_exceeded", "organization_usage_limit_exceeded"),
    *("billing_error", "enforced_spend_limit_reached", "contract_spend_limit_reached"),  # Anthropic
    "linked_organization_spend_limit_reached",
    "budget_exceeded",  # LiteLLM's proxy
    "servicequotaexceededexception",  # AWS
    "arrearage",  # Qwen
    "exceeded_current_quota_error",  # Kimi
}
# Anthropic, Gemini and OpenRouter give these no code of their own.
_SPENT_MESSAGES = (
    *("Your credit balance is too low", "You have reached your specified"),
    *("Your prepayment credits are depleted", "Rate limit exceeded: free-models-per-day"),
)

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
    spent: bool = field(default=False, compare=False)  # The account's credit or quota is used up.
    # An outage error that no request brings about, as it may a 500 or a timeout.
    general: bool = field(default=False, compare=False)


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
    found = _grade_chain(error)  # A library may attach the answer that it could not parse.
    return found.kind == "other" and (found.status or 0) < 400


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
            worst = _worst(members, alternatives=_is_a(error, {"FallbackExceptionGroup"}))
            return found if worst == Grade("other") else worst
        if _is_a(error, _SAME_AGAIN):
            return Grade("permanent")
        if _is_a(error, {"BudgetExceededError"}):  # LiteLLM's own, with a status that no server sent.
            return Grade("outage", spent=True, general=True)
        if _is_a(error, _NO_CONNECTION) or (isinstance(error, OSError) and attribute(error, "errno") in _NO_ROUTE):
            found = Grade("outage", general=True)
        elif _is_a(error, _NO_ANSWER):
            found = replace(found, kind="outage")
        if response := response_in(error):
            kind, wait = _kind_of(response), response.wait
            # A connection can break after a 200.
            kind = found.kind if kind == "other" and (response.status or 0) < 400 else kind
            wait = None if wait is None else min(max(0.0, wait), MAX_RETRY_AFTER)
            spent = _quota_is_spent(response)
            general = spent or response.status in (502, 503, 529) or "overloaded_error" in response.codes
            return Grade(kind, response.status, wait, spent, general and kind == "outage")
        if not isinstance(cause := _cause_of(error), BaseException):
            break
        error = cause
    return found


def _cause_of(error: BaseException) -> object:
    if isinstance(error, URLError) or _is_a(error, {"MaxRetryError"}):
        return attribute(error, "reason")
    if _is_a(error, {"RequestException"}) and error.args:  # requests
        return error.__cause__ or error.args[0]
    return attribute(error, "__cause__")


def _members(error: BaseException) -> Iterator[BaseException]:
    waiting = [error]
    while waiting:
        if isinstance(error := waiting.pop(), BaseExceptionGroup):
            waiting += reversed(error.exceptions)
        else:
            yield error


def _worst(members: list[Grade], alternatives: bool) -> Grade:
    """The first error of a task group ended the others, so only it can fail the item. Any can speak of the provider.

    Of `alternatives`, such as the models that pydantic-ai tries in turn, any one may do next time.
    """
    if alternatives or members[0].kind != "permanent":
        for kind in ("throttled", "outage"):
            if alike := [each for each in members if each.kind == kind]:
                return max(alike, key=lambda each: each.retry_after or 0)
    return members[0]


def _is_a(error: BaseException, names: set[str]) -> bool:
    return any(kind.__name__ in names for kind in type(error).__mro__)


def _kind_of(response: Response) -> Kind:
    status, codes = response.status or 0, response.codes
    if _quota_is_spent(response):
        return "outage"
    by_code = _AWS_KINDS if "botocore" in response.packages else _STREAM_KINDS if status < 400 else {}
    if known := codes & by_code.keys():
        return by_code[min(known)]
    if status < 400:
        return "other"
    if status == 429 or (status == 498 and response.from_llm_sdk):  # Groq's flex tier has no room.
        # OpenAI says this of one request that is larger than a whole minute's tokens, which no pace would cure.
        return "other" if response.message.startswith("Request too large") else "throttled"
    advice = response.headers.get("x-should-retry")
    if advice == "false":
        return "permanent"
    if status >= 500 or status == 408:
        return "outage"
    # 425 is Too Early, and 499 a call that was cancelled on its way. To the LLM SDKs a 409 is a lock that timed out.
    passing = advice == "true" or status in (425, 499) or (status == 409 and response.from_llm_sdk)
    return "other" if passing else "permanent"


def _quota_is_spent(response: Response) -> bool:
    if "error-code#token-limit" in response.message:  # Qwen uses OpenAI's code for the tokens of one minute.
        return False
    return (
        (response.status == 402 and (response.from_llm_sdk or "google" in response.packages))
        or bool(response.codes & _SPENT_CODES)
        or response.message.startswith(_SPENT_MESSAGES)
        or any("PerDay" in name for name in response.quotas)
    )

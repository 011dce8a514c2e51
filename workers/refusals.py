"""The error in an LLM's answer, wherever its server has put it."""

import json
import re
from contextlib import suppress
from typing import Any

from .settings import Settings

# Bytes. Several times the longest answer that the default bound allows, with its reasoning.
MAX_RESPONSE_BYTES = 256 * 1024
# OpenAI's and Anthropic's words. Qwen uses the first for the tokens of one minute, and then links to that.
_NO_CREDIT = re.compile("(?!.*#token-limit).*(insufficient_quota|credit balance is too low)", re.S)


class Refused(Exception):
    """An HTTP error. Fanout reads `status_code` and `body` to decide whether to retry."""

    advice = "check FANOUT_LLM_API_KEY, FANOUT_LLM_MODEL and your credit"

    def __init__(self, message: str, status_code: int, body: dict[str, Any]) -> None:
        super().__init__(message)
        self.status_code, self.body = status_code, body


def refusal_in(status: int, body: bytes, settings: Settings) -> Refused | None:
    """A gateway that has already sent its 200 puts the real status in the body, and a 429 may not be about the pace."""
    reply = parsed(body)
    problem = reply.get("error")
    with suppress(LookupError, TypeError):
        problem = problem or reply["choices"][0]["error"]
    if status < 300 and not problem:
        return None
    problem = problem if isinstance(problem, dict) else {"message": problem} if problem else reply
    problem = {**problem, "message": problem.get("message") or body.decode(errors="replace") or "no reason given"}
    if status < 300 and re.fullmatch("[45][0-9][0-9]", str(problem.get("code"))):
        status = int(problem["code"])
    elif status < 300 and problem.get("type") == "invalid_request_error":
        status = 400
    message = f"the LLM answered {status} ({settings.quote(problem['message'])})"
    if _NO_CREDIT.match(str(problem)):
        status = 402
    elif str(problem["message"]).startswith("Request too large"):
        status = 413
    return Refused(message, status, problem)


def parsed(body: bytes) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        match json.loads(body):
            case dict(reply) | [dict(reply)]:  # Gemini puts its errors in a list.
                return reply
    return {}

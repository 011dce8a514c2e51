"""Refusing what Dramatiq allows in a message, and the columns of dramatiq-pg's table do not."""

import json
import re
from typing import Any, NoReturn

from dramatiq import Message

from fanout_core.model.errors import InvalidInput
from fanout_core.runtime.broker import actor_errors

_UUID = re.compile(r"(?:[0-9a-f]{4}-?){7}[0-9a-f]{4}", re.IGNORECASE)
_LONGEST_DELAY_MS = 1000 * 365 * 86_400_000


def message_text(message: Message[Any]) -> str:
    if not (isinstance(message.message_id, str) and _UUID.fullmatch(message.message_id)):
        raise InvalidInput(f"the message id {message.message_id!r:.80} is not a UUID", "message_id")
    if "\0" in message.queue_name + message.actor_name:
        raise InvalidInput("the name of a message's queue or actor holds a NUL")
    return json_text(actor_errors.masked(message).encode(), f"the message for {message.actor_name!r}")


def json_text(encoded: bytes, what: str) -> str:
    """The output of a Dramatiq encoder, if Postgres takes it as JSON."""
    try:
        text = encoded.decode()
        _check_json(text)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{what} is not JSON: {error}") from None
    return text


def delay_seconds(milliseconds: float | None) -> float:
    if not abs(milliseconds or 0) <= _LONGEST_DELAY_MS:
        raise InvalidInput(f"a delay must be milliseconds, up to 1,000 years, not {milliseconds!r:.60}", "delay")
    return (milliseconds or 0) / 1000


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"it holds {constant}")


_check_json = json.JSONDecoder(parse_constant=_refuse).decode

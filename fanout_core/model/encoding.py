"""Turning users' values into text that Postgres can hold, within the stated limits."""

import json
import re
from typing import Any

from fanout_core.model import conversion
from fanout_core.model.errors import InvalidInput, Misuse, PermanentError
from fanout_core.model.masking import mask

MAX_ITEMS = 10_000_000
DATA_LIMIT = 4 * 1024 * 1024
PARAMS_LIMIT = 64 * 1024
CORRECTION_LIMIT = 64 * 1024
RESULT_LIMIT = 4 * 1024 * 1024  # Also for a step.
MAX_DEPTH = 100
KEY_LIMIT = 1024  # Well inside the 2,700 bytes that an index entry can hold.
LINE_LIMIT = 7000  # For log lines and error texts.
_LONGEST_CREDENTIAL = 8192  # So much is masked beyond a cut, which could otherwise leave the start of one.

_encode = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=conversion.json_form
).encode
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def dumps(value: Any) -> str:
    """Compact JSON that is valid UTF-8: a lone surrogate becomes its JSON escape."""
    if type(value) is int:  # Many items are ids, and setting the encoder up costs several times as much as this.
        return str(value)
    try:
        text = _encode(value)
    except TypeError:
        text = _encode(conversion.with_plain_keys(value))
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def loads(text: str) -> Any:
    """Read stored JSON. An integer with more digits than this process may convert comes as a string of them."""
    try:
        return json.loads(text)
    except ValueError:
        return json.loads(text, parse_int=_integer_or_digits)


def _integer_or_digits(digits: str) -> int | str:
    try:
        return int(digits)
    except ValueError:
        return digits


def encode(value: Any, limit: int, what: str) -> str:
    """Return `value` as JSON of at most `limit` bytes, or raise InvalidInput that calls it `what`."""
    try:
        text = dumps(value)
    except RecursionError:
        raise _too_deep(what) from None
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"{what} is not JSON: {fault(value, error)}") from None
    if len(text) > 2 * MAX_DEPTH:
        size = len(text) if text.isascii() else len(text.encode())
        if size > limit:
            raise InvalidInput(f"{what} is {size:,} bytes as JSON, over the limit of {limit:,}")
        if text.count("[") + text.count("{") > MAX_DEPTH and _depth(value) > MAX_DEPTH:
            raise _too_deep(what)
    return text


def fault(value: object, error: Exception) -> str:
    """Why converting a value raised this error."""
    try:
        return conversion.fault_in(value) or str(error)
    except RecursionError:  # It holds itself.
        return str(error)


def _too_deep(what: str) -> InvalidInput:
    return InvalidInput(f"{what} is nested more than {MAX_DEPTH} levels deep")


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [node for node in level if isinstance(node, dict | list | tuple)]:
        depth += 1
        level = [child for node in level for child in (node.values() if isinstance(node, dict) else node)]
    return depth


def check_key(key: object) -> str:
    """Return the key of an item, task or step, or raise InvalidInput."""
    if not isinstance(key, str):
        raise InvalidInput(f"a key must be a string, not {type(key).__name__} {key!r:.60}", "key")
    if _NOT_TEXT.search(key):
        raise InvalidInput(f"the key {key[:60]!r} holds a NUL or a lone surrogate", "key")
    if len(key.encode()) > KEY_LIMIT:
        raise InvalidInput(f"the key {key[:60]!r}... is longer than {KEY_LIMIT:,} bytes", "key")
    return key


def storable(text: str, limit: int = LINE_LIMIT) -> str:
    """An error's or a log line's text, masked and fit for a text column."""
    return fitted(mask(text[: limit + _LONGEST_CREDENTIAL]), limit)


def fitted(text: str, limit: int = LINE_LIMIT) -> str:
    """Spell out what a text column cannot hold, and cut to `limit` bytes on a character boundary."""
    spelled = text[:limit].replace("\0", "\\x00").encode(errors="backslashreplace")
    return spelled[:limit].decode(errors="ignore")


def describe(error: BaseException) -> str:
    """An exception as storable text, even if its own __str__ raises."""
    try:
        text = str(error)
    except Exception:
        text = "(its text cannot be shown)"
    if text and isinstance(error, PermanentError):
        return storable(text)
    return storable(f"{type(error).__name__}: {text}" if text else type(error).__name__)


def encode_result(value: object, what: str) -> str:
    """A value that cannot be stored is a permanent error: a retry would pay for the same value again."""
    try:
        return encode(value, RESULT_LIMIT, what)
    except InvalidInput as error:
        raise Misuse(str(error)) from None

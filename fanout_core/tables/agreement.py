"""When two values are the same answer. docs/files.md states these rules."""

import json
import re
import unicodedata
from contextlib import suppress
from datetime import datetime
from decimal import Context, Decimal
from functools import lru_cache
from typing import Any

_NUMBER = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]{1,3})?")  # "007" is a code.
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]+)?")
_SPREADSHEET = Context(prec=15)  # The digits that one keeps.
_TRUTHS = {"true": True, "yes": True, "false": False, "no": False}
_YEAR_LAST = re.compile(r"([0-9]{1,2})[-/]([0-9]{1,2})[-/]([0-9]{4})")
_YEAR = re.compile(r"(?<![0-9])[0-9]{4}(?![0-9])")
_DATE_FILLER = re.compile(r"(?<=[0-9])(st|nd|rd|th)\b|\bof\b|(?<=sep)t\b|[-/.,年月日]")
_DATE_FORMS = ("%Y %m %d", "%d %m %Y", "%d %B %Y", "%d %b %Y", "%B %d %Y", "%b %d %Y", "%Y %b %d")
_LONGEST_READ = 64  # Longer text is no number or date.
_GUARDED = re.compile(r"'(?=\s*[-=+@＝＋－＠])")


def day_is_first(value: Any) -> bool | None:
    """What a date such as 25/12/2024 shows of how its column writes dates. Most values show nothing."""
    found = _YEAR_LAST.fullmatch(value) if type(value) is str else None
    return None if found is None or (int(found[1]) > 12) == (int(found[2]) > 12) else int(found[1]) > 12


def unguarded(text: str) -> str:
    """Text without the apostrophe by which an exported CSV file keeps it from being a formula."""
    return text[1:] if _GUARDED.match(text) else text


def agree(one: Any, other: Any, day_first: tuple[bool | None, bool | None] = (None, None)) -> bool:
    """Whether two JSON values agree. `day_first` says how each one's column writes dates, if that is known."""
    if one == other:
        return True
    if isinstance(other, list | dict) and not isinstance(one, list | dict):
        return agree(other, one, (day_first[1], day_first[0]))
    if not isinstance(one, list | dict):
        return bool(_meaning(one, day_first[0]) == _meaning(other, day_first[1]))
    if not isinstance(other, list | dict):
        other = _from_cell(other, type(one))
    if isinstance(one, list):
        alike = isinstance(other, list) and len(one) == len(other)
        return alike and all(agree(*pair, day_first) for pair in zip(one, other, strict=True))
    return isinstance(other, dict) and all(agree(one.get(name), other.get(name), day_first) for name in one | other)


def _from_cell(cell: Any, kind: type) -> Any:
    """The list or object that a spreadsheet's cell stands for."""
    if _meaning(cell, None) is None:
        return kind()
    if not isinstance(cell, str):
        return [cell]
    with suppress(ValueError, RecursionError):
        if isinstance(parsed := json.loads(cell), kind):
            return parsed
    return cell.split(";")


def _meaning(value: Any, day_first: bool | None) -> Any:
    if isinstance(value, float):
        return _number(repr(value))
    if not isinstance(value, str):
        return value
    text = " ".join(unicodedata.normalize("NFC", unguarded(value)).casefold().split())
    return text if len(text) > _LONGEST_READ else _read(text, day_first)


@lru_cache(maxsize=4096)
def _read(text: str, day_first: bool | None) -> Any:
    if not text or text in _TRUTHS:
        return _TRUTHS.get(text)
    digits = text.replace("\u2212", "-").replace(",", "" if _THOUSANDS.fullmatch(text) else ".")
    if _NUMBER.fullmatch(digits):
        return _number(digits)
    return (_YEAR.search(text) and _moment(text, day_first)) or text


def _number(digits: str) -> Decimal:
    number = Decimal(digits)
    return number if number == number.to_integral_value() else _SPREADSHEET.plus(number)


def _moment(text: str, day_first: bool | None) -> datetime | None:
    with suppress(ValueError):
        return datetime.fromisoformat(text.upper())
    if found := _YEAR_LAST.fullmatch(text):
        if (shown := day_is_first(text)) is not None:
            day_first = shown
        if day_first is None and int(found[1]) != int(found[2]):
            return None
        text = text if day_first else f"{found[2]} {found[1]} {found[3]}"
    words = " ".join(_DATE_FILLER.sub(" ", text).split())
    for form in _DATE_FORMS if words.count(" ") == 2 else ():
        with suppress(ValueError):
            return datetime.strptime(words, form)
    return None

"""Array literals, passed as one bound parameter. The driver's ARRAY[...] costs a parse node for each element."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any


def plain(values: Iterable[object]) -> str:
    """An array of numbers, booleans or UUIDs, which may hold None."""
    return "{" + ",".join(map(str, values)).replace("None", "NULL") + "}"


def texts(values: Sequence[str | None]) -> str:
    """An array of strings, which may hold None. No string may hold a NUL, as none in Postgres can."""
    if None in values:
        return "{" + ",".join("NULL" if value is None else f'"{_escape(value)}"' for value in values) + "}"
    joined = _escape("\0".join(values))  # type: ignore[arg-type]
    return '{"' + joined.replace("\0", '","') + '"}' if values else "{}"


def columns(rows: Sequence[Sequence[Any]], **literals: Callable[[Sequence[Any]], str]) -> dict[str, str]:
    """An array for each column of the rows. `literals` names the columns in order, with `plain` or `texts`."""
    values = zip(*rows, strict=True) if rows else [()] * len(literals)
    return {name: literal(column) for (name, literal), column in zip(literals.items(), values, strict=True)}


def _escape(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"')

"""A task's records as the columns of an export, and those as a pandas or Polars frame."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cache
from importlib import import_module
from itertools import chain, islice
from typing import Any, NamedTuple

from fanout_core.files.layout import OTHER_FIELDS, SINGLE, SPREAD, Layout, Source, dated, parts_of
from fanout_core.model.encoding import dumps
from fanout_core.model.errors import FanoutError
from fanout_core.model.frames import ColumnTypes
from fanout_core.model.values import ItemRecord

_AT_ONCE = 1000
_EXACT_IN_A_FLOAT = 2**53
_NUMBERS = {f"{sign}Int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)} | {"Float32", "Float64"}
_KINDS: dict[str, set[type]] = {"Boolean": {bool}, "String": {str}, "Categorical": {str}, "Enum": {str}}
_KINDS |= {name: {float, int} if name.startswith("Float") else {int} for name in _NUMBERS}


class Column(NamedTuple):
    """Values with None for gaps, and their type's name in Narwhals. That is None if they have no single one."""

    values: list[Any]
    type: str | None
    unit: str | None = None
    zone: str | None = None


def to_pandas(records: Iterable[ItemRecord], types: ColumnTypes) -> Any:
    pandas = _library("pandas")

    def series(column: Column) -> Any:
        values, name = column.values, column.type
        if name == "Datetime":
            moments = pandas.to_datetime(pandas.Series(values), format="ISO8601", utc=column.zone is not None)
            return (moments.dt.tz_convert(column.zone) if column.zone else moments).dt.as_unit(column.unit)
        if name == "Duration":
            return pandas.Series(values, dtype=f"timedelta64[{column.unit}]")
        if name in _NUMBERS or name == "Boolean":
            nullable = "boolean" if name == "Boolean" else name
            plain = "bool" if name == "Boolean" else name.lower()
            return pandas.Series(values, dtype=nullable if "Float" not in name and None in values else plain)
        if name == "Categorical":
            return pandas.Series(values, dtype="category")
        return pandas.Series(values, dtype=None if name == "String" else object)

    return pandas.DataFrame(_built(records, types, series, lambda values: pandas.Series(values, dtype=object)))


def to_polars(records: Iterable[ItemRecord], types: ColumnTypes) -> Any:
    polars = _library("polars")

    def series(column: Column) -> Any:
        values, name = column.values, column.type
        unit = "ms" if column.unit == "s" else column.unit
        if name == "Datetime":
            texts = polars.Series(values, dtype=polars.String)
            return texts.str.to_datetime(
                f"%Y-%m-%dT%H:%M:%S%.f{'%#z' if column.zone else ''}", time_unit=unit, time_zone=column.zone
            )
        if name == "Duration":
            return polars.Series(values, dtype=polars.Duration(unit))
        if name in _KINDS or name in ("Date", "Time"):
            return polars.Series(values, dtype=getattr(polars, name))
        if len(_kinds(values)) > 1:
            return as_json(values)
        # Polars takes the type of nested values from the first few, and drops or converts what does not fit it.
        inferred = polars.Series(values, strict=False)
        return inferred if inferred.dtype != polars.Object and inferred.to_list() == values else as_json(values)

    def as_json(values: list[Any]) -> Any:
        return polars.Series([None if value is None else _text(value) for value in values], dtype=polars.String)

    return polars.DataFrame(_built(records, types, series, as_json, polars.exceptions.PolarsError))


def gathered(records: Iterable[ItemRecord]) -> dict[str, tuple[Source, list[Any]]]:
    """Each heading of an export, with its source and its values."""
    layout, count, source = Layout(), 0, iter(records)
    found: dict[Source, list[Any]] = {}

    def put(where: Source, values: Iterable[Any]) -> None:
        layout.number(where)
        column = found.setdefault(where, [])
        column += [None] * (count - len(column))
        column += values

    while rows := list(map(parts_of, islice(source, _AT_ONCE))):
        others: dict[int, dict[str, Any]] = {}
        for part, wholes in zip(SINGLE + SPREAD, zip(*rows, strict=True), strict=True):
            kinds = set(map(type, wholes)) - {type(None)}
            if part in SINGLE or dict not in kinds:
                if kinds:
                    put((part, None), wholes)
                continue
            if kinds != {dict}:
                for whole in wholes:  # Columns stand in the order in which they first occur.
                    if type(whole) is dict:
                        for name in whole:
                            layout.has_column(part, name)
                    elif whole is not None:
                        break
                put((part, None), (None if type(whole) is dict else whole for whole in wholes))
            objects = [whole if type(whole) is dict else {} for whole in wholes]
            names = {name: layout.has_column(part, name) for name in dict.fromkeys(chain.from_iterable(objects))}
            for name in filter(names.get, names):
                put((part, name), [each.get(name) for each in objects])
            for row, each in enumerate(objects) if not all(names.values()) else ():
                if rest := {name: value for name, value in each.items() if not names[name]}:
                    others.setdefault(row, {})[part] = rest
        if others:
            put((OTHER_FIELDS, None), map(others.get, range(len(rows))))
        count += len(rows)
    headings = layout.headings()
    for where in {*found, *headings}:
        found.setdefault(where, []).extend([None] * (count - len(found[where])))
    for where, values in found.items():
        for row, value in enumerate(values) if (home := layout.home(where)) != where else ():
            if value is not None:
                found[home][row] = dated(value) if home[0] == "column" else value
    return {heading: (where, found[where]) for where, heading in headings.items()}


def _built(
    records: Iterable[ItemRecord],
    types: ColumnTypes,
    series: Callable[[Column], Any],
    untyped: Callable[[list[Any]], Any],
    *errors: type[Exception],
) -> dict[str, Any]:
    """A column whose values do not fit a type, as those that were added later may not, keeps its values."""
    built, columns = {}, gathered(records)
    for heading in list(columns):
        (part, name), values = columns.pop(heading)
        if part == "spent":
            values = [None if amount is None else float(amount) for amount in values]
        own = [{"attempts": "Int64"}.get(part, "String"), None, None] if part in SINGLE else None
        for declared in (types.get(name or "") if part == "data" else own, None):
            with suppress(ValueError, TypeError, ArithmeticError, KeyError, *errors):
                built[heading] = series(_typed(values, *declared) if declared else _inferred(values))
                break
        else:
            built[heading] = untyped(values)
    return built


def _typed(values: list[Any], name: Any, unit: str | None, zone: str | None) -> Column:
    """Raises unless the values are the JSON of that type."""
    read = _READERS.get(name)
    if not _kinds(values) <= ({str} if read else _KINDS[name]):
        raise TypeError(name)
    if read is not None and name != "Datetime":  # Each library reads those itself, to the nanosecond.
        values = [None if value is None else read(value) for value in values]
    return Column(values, "Categorical" if name == "Enum" else name, unit, zone)


def _inferred(values: list[Any]) -> Column:
    kinds = _kinds(values)
    if kinds == {int, float} and all(abs(value) <= _EXACT_IN_A_FLOAT for value in values if type(value) is int):
        kinds = {float}
    names = {bool: "Boolean", int: "Int64", float: "Float64", str: "String", date: "Date"}
    return Column(values, names.get(kinds.pop()) if len(kinds) == 1 else None)


def _kinds(values: list[Any]) -> set[type]:
    return set(map(type, values)) - {type(None)}


def _text(value: Any) -> str:
    text = value if isinstance(value, str) else value.isoformat() if isinstance(value, date) else dumps(value)
    return text.encode(errors="backslashreplace").decode()


@cache
def _duration_reader() -> Callable[[str], timedelta]:
    from pydantic import TypeAdapter

    return TypeAdapter(timedelta).validate_python


_READERS: dict[str, Callable[[str], Any]] = {
    "Date": date.fromisoformat,
    "Datetime": datetime.fromisoformat,
    "Time": time.fromisoformat,
    "Decimal": Decimal,
    "Duration": lambda text: _duration_reader()(text),
}


def _library(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise FanoutError(f"to_{name} needs {name}: pip install {name}") from None

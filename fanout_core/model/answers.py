"""A result as columns: the names by which it is corrected and compared."""

from collections.abc import Mapping
from typing import Any

# An object under this name in a result gives a column for each of its entries.
OWN_COLUMNS = "_columns"
FIELDS = "fields"  # An object under this name has the answers that the page shows, each a column too.
WARNINGS = "warnings"  # An object under this name says which of those a person should check, and why.
WHOLE = "result"  # The column of a result that is not an object.


def columns_of(result: Any) -> dict[str, Any]:
    """Where names are shared, one of its own columns counts first, and one of its `fields` last."""
    if not isinstance(result, dict):
        return {} if result is None else {WHOLE: result}
    own, fields = _part(result, OWN_COLUMNS), _part(result, FIELDS)
    if own is None and fields is None:
        return result
    columns = dict(own or {})
    for name, value in (*result.items(), *(fields or {}).items()):
        if name != OWN_COLUMNS or own is None:
            columns.setdefault(name, value)
    return columns


def fields_of(result: Any) -> dict[str, Any]:
    """The columns that stand for its `fields`, or all of them if it has none."""
    if not (isinstance(result, dict) and (fields := _part(result, FIELDS))):
        return columns_of(result)
    own = _part(result, OWN_COLUMNS) or {}
    return {name: own.get(name, value) for name, value in fields.items()}


def corrected(result: Any, correction: Mapping[str, Any]) -> Any:
    """A copy of the result with a person's values in their places."""
    if not correction:
        return result
    if not isinstance(result, dict):
        columns = columns_of(result) | dict(correction)
        return columns[WHOLE] if columns.keys() == {WHOLE} else columns
    own, fields = _part(result, OWN_COLUMNS) or {}, _part(result, FIELDS) or {}
    copy = dict(result)
    if own:
        columns = own | _reviewed(own, fields, _part(result, WARNINGS) or {}, correction)
        copy[OWN_COLUMNS] = {name: correction.get(name, value) for name, value in columns.items()}
    if fields:
        given = {name: value for name, value in correction.items() if name in own or name not in result}
        copy[FIELDS] = {name: _like(value, given.get(name, value)) for name, value in fields.items()}
    rest = (name for name in correction if name not in own and (name in result or name not in fields))
    return copy | {name: correction[name] for name in rest}


def _reviewed(
    own: dict[str, Any], fields: dict[str, Any], warnings: dict[str, Any], correction: Mapping[str, Any]
) -> dict[str, Any]:
    """The columns that spoke of the handler's values for fields which a person has since corrected or accepted."""
    # Such a heading ends in stars if a field has its name.
    headings = {heading.rstrip("*"): heading for heading in own if heading not in fields}
    cells: dict[str, Any] = {}
    to_check = own[headings["to check"]] if "to check" in headings else None
    for name in fields.keys() & correction.keys():
        accepted = correction[name] in (fields[name], own.get(name, fields[name]))
        cells[f"{name} (check)"] = "accepted by a person" if accepted else "corrected by a person"
        if not accepted:
            cells[f"{name} (quotation)"] = cells[f"{name} (page)"] = None
        if name in warnings and isinstance(to_check, str):
            to_check = f"\n{to_check}\n".replace(f"\n{name}: {warnings[name]}\n", "\n").strip("\n") or None
            cells["to check"] = to_check
    return {headings[name]: cell for name, cell in cells.items() if name in headings}


def _part(result: dict[str, Any], name: str) -> dict[str, Any] | None:
    return part if isinstance(part := result.get(name), dict) else None


def _like(old: Any, new: Any) -> Any:
    """A column has a list as one text, and its field stays a list."""
    return [each for each in new.split("; ") if each] if isinstance(old, list) and isinstance(new, str) else new

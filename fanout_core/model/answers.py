"""A result as columns: the names by which it is corrected and compared."""

from collections.abc import Mapping
from typing import Any

# An object under this name in a result gives a column for each of its entries.
OWN_COLUMNS = "_columns"
WHOLE = "result"  # The column of a result that is not an object.


def columns_of(result: Any) -> dict[str, Any]:
    """Where a field and one of its own columns share a name, the column counts."""
    if not isinstance(result, dict):
        return {} if result is None else {WHOLE: result}
    if not isinstance(own := result.get(OWN_COLUMNS), dict):
        return result
    return own | {name: value for name, value in result.items() if name != OWN_COLUMNS and name not in own}


def corrected(result: Any, correction: Mapping[str, Any]) -> Any:
    """A copy of the result with a person's values in their places."""
    if not correction:
        return result
    if not isinstance(result, dict):
        columns = columns_of(result) | dict(correction)
        return columns[WHOLE] if columns.keys() == {WHOLE} else columns
    if not isinstance(own := result.get(OWN_COLUMNS), dict):
        return result | dict(correction)
    fields = {name: value for name, value in correction.items() if name not in own}
    return result | fields | {OWN_COLUMNS: {name: correction.get(name, value) for name, value in own.items()}}

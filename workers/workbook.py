"""The spreadsheet of `extract_documents`, for a reader who has never seen Fanout."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import date
from typing import Any

from fanout_core import ItemRecord
from fanout_core.files import Export

from .fields import WantedField
from .params import Questions
from .results import passage_cells

_OTHER_KIND = "it is not a kind of file that can be read"
_NOT_RUN = {"pending": "it has not run yet", "processing": "it is still running", "cancelled": "it was cancelled"}


def rows(export: Export) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row with the name of its sheet. docs/bundled-jobs.md describes them."""
    params = export.status.params
    asked = Questions(fields=params.get("fields", []), quotations=params.get("quotations", False))
    first = "Answers" if asked.fields else "Documents"
    blank = dict.fromkeys(_row(None, asked))
    key, not_read = list(blank)[:2]
    yield first, blank
    for field in asked.fields:
        about = {"what was asked": field.description or None, "choices": "; ".join(field.choices) or None}
        yield "Fields", {"field": field.name, "type": field.type.replace("_", " or "), **about}
    for record in export.items:
        yield first, _row(record, asked)
        yield "Details", _details(record, with_text=bool(asked.fields))
    if export.state in (None, "failed"):
        found = export.status.result or {}
        names = list(dict.fromkeys([*export.skipped, *found.get("names", ())]))
        if unnamed := found.get("files_not_read", 0) - len(found.get("names", ())):
            names.append(f"and {unnamed:,} more")
        yield from ((first, {key: name, not_read: _OTHER_KIND}) for name in names)


def _row(record: ItemRecord | None, asked: Questions) -> dict[str, Any]:
    result = (record and record.result) or {}
    correction = record.correction if record else {}
    row: dict[str, Any] = {}
    names = {field.name for field in asked.fields}

    def add(heading: str, cell: object) -> None:
        while heading in names:
            heading += "*"
        row[heading] = cell

    add("key", record and record.key)
    add("not read", record and _why_not_read(record))
    warnings = {name: text for name, text in result.get("warnings", {}).items() if name not in correction}
    for field in asked.fields:
        name, said = field.name, result.get("fields", {}).get(field.name)
        behind = result.get("answers", {}).get(name, [])[: None if field.type == "list" else 1]
        row[name] = _cell(correction.get(name, said), field)
        if name not in correction:
            check = warnings.get(name) or ("quotation found" if behind and asked.quotations else None)
        elif result and row[name] == _cell(said, field):
            check = "accepted by a person"
        else:
            check = f"corrected by a person; the model gave {_words(said)}" if result else "filled in by a person"
            # Only a passage that was given for this value may stand beside it.
            behind = [each for each in result.get("answers", {}).get(name, []) if each["value"] == correction[name]]
        if asked.quotations:
            for heading, cell in passage_cells(name, behind).items():
                add(heading, cell)
        add(f"{name} (check)", check)
    if asked.fields:
        add("to check", "; ".join(warnings) or None)
    add("note", result.get("note"))
    if not asked.fields:
        add("text", result.get("text"))
    return row


def _details(record: ItemRecord, *, with_text: bool) -> dict[str, Any]:
    result = record.result or {}
    cells = {"key": record.key, "state": str(record.state), "attempts": record.attempts}
    cells |= {name: result.get(name) for name in ("pages", "parts")}
    cells |= {"text": result.get("text")} if with_text and "text" in result else {}
    return cells | {f"spent.{name}": amount for name, amount in record.spent.items()}


def _why_not_read(record: ItemRecord) -> str | None:
    if record.state != "failed":
        return _NOT_RUN.get(record.state)
    reason = (record.error or "it failed").removeprefix("PermanentError: ")
    if isinstance(path := record.data.get("path") if isinstance(record.data, dict) else record.data, str) and path:
        reason = reason.replace(path, "the file")
    return re.sub(r"(?<![\w/])(\w+:/)?(/[^\s/'\"]+){2,}", "…", reason)  # Any other path or URL.


def _cell(value: Any, field: WantedField) -> Any:
    if field.type == "date" and isinstance(value, str) and len(value) == 10 and value >= "1900-03":
        with suppress(ValueError):  # Spreadsheets have no earlier dates.
            return date.fromisoformat(value)
    if isinstance(value, list):
        return "; ".join(map(str, value)) or None
    return None if value == "" else value


def _words(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "; ".join(map(str, value)) if isinstance(value, list) else "no value" if value is None else str(value)

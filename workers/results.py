"""Put together a document's result from what the model said about each of its parts."""

import json
from dataclasses import asdict, dataclass, replace
from typing import Any

from .fields import Value, WantedField
from .params import DocumentParams
from .quotations import Pages
from .texts import Text, start_that_fits

# Bytes that a result may take.
RESULT_LIMIT = 4 * 1024 * 1024


@dataclass
class Reading:
    """What the model said about the part that begins at `start`: for each field, its `value` and its `quote`.

    `doubt` says why the model may not have seen all of that part.
    """

    start: int
    said: dict[str, dict[str, Any]]
    doubt: str | None = None


@dataclass
class Answer:
    """One part's value for one field. `verified` is None unless quotations were asked for."""

    value: Value
    part: int
    quote: str | None = None
    page: int | None = None
    verified: bool | None = None


def build_result(document: Text, readings: list[Reading], params: DocumentParams) -> dict[str, Any]:
    """docs/bundled-jobs.md describes it."""
    found: dict[str, Any] = {}
    if params.fields:
        pages = Pages(document) if params.quotations else None
        found = {"fields": {}, "answers": {}, "warnings": {}, "parts": len(readings)}
        for field in params.fields:
            answers, warnings = _answers(field, readings, pages)
            found["fields"][field.name] = _value(field, answers)
            found["answers"][field.name] = [asdict(answer) | _place_in_scan(answer, document) for answer in answers]
            if warnings:
                found["warnings"][field.name] = "; ".join(warnings)
        found |= {"llm_truncated": document.truncated, "_columns": _columns(found, params.quotations, document.note)}
    if params.omit_text:
        return {name: value for name, value in document.as_result().items() if name != "text"} | found
    # The answers come first: it is the text that gives way.
    text = start_that_fits(document.text, max(0, RESULT_LIMIT - len(json.dumps([found, document.ocr_pages])) - 2000))
    return replace(document, text=text, truncated=document.truncated or text != document.text).as_result() | found


def _answers(field: WantedField, readings: list[Reading], pages: Pages | None) -> tuple[list[Answer], list[str]]:
    """Each different answer once, those whose quotation was found first, and what a person should check."""
    given, warnings = [], []
    for part, reading in enumerate(readings, 1):
        said = reading.said[field.name]
        if reading.doubt:
            warnings.append(f"the LLM's server may have cut the text, since {reading.doubt}")
        try:
            answer = Answer(field.typed(said["value"]), part)
        except ValueError:
            warnings.append(f"the model said {_shown(said['value']):.200}, which is not {field.expected:.200}")
            continue
        if answer.value in (None, "", []):
            continue
        if pages:
            answer.quote = said["quote"]
            answer.verified, answer.page = pages.find(answer.quote or "", reading.start)
        given.append(answer)
    different: dict[str, Answer] = {}
    for answer in sorted(given, key=lambda each: not each.verified):
        different.setdefault(_likeness(answer.value), answer)
    answers = list(different.values())
    if len(answers) > 1 and field.type != "list":
        each = (
            f"{_shown(one.value):.200} ({f'page {one.page}' if one.page else f'part {one.part}'})" for one in answers
        )
        warnings.append(f"the parts disagree: {', '.join(each)}")
    for answer in answers:
        if answer.verified is False:
            fault = "is not in the document" if answer.quote else "is missing"
            warnings.append(f"the quotation for {_shown(answer.value):.200} {fault}")
    return answers, list(dict.fromkeys(warnings))


def _place_in_scan(answer: Answer, document: Text) -> dict[str, Any]:
    """Finding it later would take OCR again."""
    scan = document.scans.get(answer.page)
    return {"boxes": scan.boxes(answer.quote)} if scan and answer.quote else {}


def _value(field: WantedField, answers: list[Answer]) -> Value:
    if not answers or field.type != "list":
        return answers[0].value if answers else None
    entries: dict[str, str] = {}
    for answer in sorted(answers, key=lambda each: each.part):
        for entry in answer.value if isinstance(answer.value, list) else ():
            entries.setdefault(_likeness(entry), entry)
    return list(entries.values())


def _columns(found: dict[str, Any], quotations: bool, note: str | None) -> dict[str, Any]:
    """The document's cells in a spreadsheet. Every row has every name, which keeps the columns in order."""
    columns: dict[str, Any] = {}

    def add(heading: str, cell: object) -> None:
        while heading in found["fields"]:
            heading += "*"
        columns[heading] = cell

    for name, value in found["fields"].items():
        columns[name] = "; ".join(value) if isinstance(value, list) else value
        if quotations:
            behind = found["answers"][name][: None if isinstance(value, list) else 1]
            for heading, cell in passage_cells(name, behind).items():
                add(heading, cell)
            add(f"{name} (check)", found["warnings"].get(name) or ("quotation found" if behind else None))
    warnings = [note, *(f"{name}: {warning}" for name, warning in found["warnings"].items())]
    add("to check", "\n".join(filter(None, warnings)) or None)
    return columns


def passage_cells(name: str, answers: list[dict[str, Any]]) -> dict[str, Any]:
    """The quotations and the pages of the answers behind a field's value, by heading."""
    pages = list(dict.fromkeys(answer["page"] for answer in answers if answer["page"]))
    return {
        f"{name} (quotation)": "\n".join(answer["quote"] for answer in answers if answer["quote"]) or None,
        f"{name} (page)": pages[0] if len(pages) == 1 else "; ".join(map(str, pages)) or None,
    }


def _likeness(value: Value) -> str:
    """The same for values that differ only in case, in white space, or as 12 and 12.0 do."""
    whole = int(value) if isinstance(value, float) and value.is_integer() else value
    return " ".join(str(whole).casefold().split())


def _shown(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)

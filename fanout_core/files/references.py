"""The exports of reference managers and literature databases, with the same names for their main fields.

Their libraries take whole files and pass over a damaged record, so each is given one record at a time.
"""

import re
from collections import deque
from collections.abc import Iterator
from itertools import chain
from typing import Any

from fanout_core.files import bibtex, tagged
from fanout_core.files.text import ROW_LIMIT, TOO_LARGE, BadRow, Line, Row, whole_lines

# Every record has these. Each is the first that the record has of the names that the formats give it.
_MAIN = {
    "title": ("title", "primary_title", "document_title"),
    "authors": ("authors", "first_authors", "author", "short_authors"),
    "year": ("year", "publication_year", "date"),
    "journal": ("journal", "journaltitle", "journal_name", "alternate_title3", "secondary_title", "publication_name"),
    "abstract": ("abstract", "notes_abstract"),
    "doi": ("doi", "article_ids", "location_ids"),
}
_YEAR = re.compile(r"\b[12][0-9]{3}")
_DOI = re.compile(r"\b10\.[0-9]{4,9}/\S+(?= \[doi\])")


def is_reference(line: str) -> bool:
    """Whether a record of some format starts on this line."""
    return _style_of(line) is not None


def _style_of(line: str) -> tagged.Style | bibtex.Style | None:
    if bibtex.Style.start.match(line):
        return bibtex.Style()
    return next((style for style in tagged.STYLES if style.start.match(line)), None)


def read_references(pieces: Iterator[Line]) -> Iterator[Row]:
    """Yield an object for each record. What stands before the first is the database's own heading."""
    lines = whole_lines(pieces)
    heading: deque[Line] = deque(maxlen=10)
    for number, line in lines:
        if style := _style_of(line):
            style.check_outside(heading)
            for record in _records(chain([(number, line)], lines), style.start):
                for start, fields in style.parse(record):
                    yield start, _with_main_fields(fields)
            return
        if line.strip():
            heading.append((number, line))
    if heading:
        raise BadRow(1, "no record of RIS, PubMed, BibTeX, Web of Science, EndNote or RefWorks is here; give --format")


def _records(lines: Iterator[Line], start: re.Pattern[str]) -> Iterator[list[Line]]:
    record: list[Line] = []
    size = 0
    for line in lines:
        if record and start.match(line[1]):
            yield record
            record, size = [], 0
        elif record and record[-1][1].isspace() and is_reference(line[1]):
            raise BadRow(line[0], "references in another format start here; give each format in a file of its own")
        record.append(line)
        if (size := size + len(line[1])) > ROW_LIMIT:
            raise BadRow(record[0][0], TOO_LARGE)
    yield record


def _with_main_fields(fields: dict[str, Any]) -> dict[str, Any]:
    main: dict[str, Any] = {}
    for name, sources in _MAIN.items():
        source = next((source for source in sources if fields.get(source)), name)
        value = fields.get(source) or ([] if name == "authors" else "")
        if name == "year" and (year := _YEAR.search(str(value))):
            value = year[0]
        elif name == "doi" and source != name:  # PubMed lists it among other identifiers.
            value = doi[0] if (doi := _DOI.search(" ".join(fields.get(one, "") for one in sources))) else ""
        if source == name or value == fields[source]:
            fields.pop(source, None)
        main[name] = value
    return main | {name: value for name, value in fields.items() if name not in main}

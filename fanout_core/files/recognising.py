"""The format of a file whose name does not say. It is a list of lines only if it shows no sign of being more."""

import re
from collections.abc import Iterator
from itertools import groupby, pairwise

from fanout_core.files import csv_input, margins
from fanout_core.files.references import is_reference
from fanout_core.files.text import BadRow, Line, sampled, whole_lines

_RIS = "export references as RIS"
# How other things begin, what they are, and what to do.
_OTHERS = [
    (r"\s*(\{\s*(\"|$)|\[\s*(\{|\[|\"[^\"]*\"\s*[,\]]|$))", "JSON", "give --format json or --format jsonl"),
    (r"\s*<(\?xml|!doctype|html|xml|table|records|\w+ xmlns)", "XML or HTML", f"save it as CSV, or {_RIS}"),
    (r"%PDF-|\{\\rtf|PK\x03\x04", "a document or an archive", "give --format xlsx if it is a workbook"),
    (r"(.*\n){1,5}[ |:+]*-{3,}[ :]*[|+][-| :+]*$", "a table drawn in text", "save it as CSV"),
    (r">\S.*\n[A-Z*-]{10,}$", "FASTA", "save it as CSV"),
    (r"(.*\n){0,9}(<1>$|Record #?1 of \d|EXPORT DATE:|\{Reference Type\}:)", "a database's report", _RIS),
    (r"1[.:] (.*\n){1,80}?.*\bPMID: \d+", "PubMed's summary or abstract text", "save it in the format PubMed"),
]
_LABEL = re.compile(r"[ -]*([^\W\d][\w -]{0,30}(?::\s|：| = ))|([A-Z][A-Z0-9]{1,3} +- |%\w )")
_LINES = "--format lines for one item a line"


def format_of_text(first: str, pieces: Iterator[Line], ending: str) -> tuple[str, Iterator[Line]]:
    """The format, and the pieces again. `first` is the first piece that is not blank."""
    opening = first.lstrip()[:1] if ending != ".txt" else ""
    if opening in ("[", "{"):
        return "json" if opening == "[" else "jsonl", pieces
    sample, lines = sampled(whole_lines(pieces))
    if any(is_reference(line) for _, line in sample[:40]) and _has_tags(sample):
        return "references", lines
    if csv_input.WEB_OF_SCIENCE.match(first) or csv_input.SEPARATOR_LINE.fullmatch(first):
        return "csv", lines
    start = "".join(line[:500].rstrip() + "\n" for _, line in sample)
    for pattern, kind, advice in _OTHERS:
        if re.match(pattern, start, re.IGNORECASE | re.MULTILINE):
            raise BadRow(sample[0][0], f"this looks like {kind}; {advice}, or give {_LINES}")
    if table := _table_format(sample, ending):
        return table, lines
    if _has_records(start):
        cause = "records or paragraphs here seem to take several lines each"
        raise BadRow(sample[0][0], f"{cause}; save them as CSV, JSON or RIS, or give {_LINES}")
    return "jsonl" if opening == '"' else "lines", lines


def _has_tags(sample: list[Line]) -> bool:
    """One line that starts like a reference may be chance."""
    return sum(bool(re.match(r"[A-Z][A-Z0-9]{1,3}[ -]|%\S |\s*[\w-]+\s*=|@.*=", line)) for _, line in sample) > 1


def _table_format(sample: list[Line], ending: str) -> str | None:
    """A table is known by names over numbers. Without those, its first line may as well be an item."""
    doubt = None
    for separator in "\t,;|":
        format = "tsv" if separator == "\t" else "csv"
        rows = [margins.Cells(0, cells) for cells in csv_input.split(sample, separator)]
        split = [row for row in rows if len(row.values) > 1]
        if len(split) < 2:
            continue
        alike = len({len(row.cells) for row in split}) == 1
        even = alike and len({len(row.cells) for row in rows}) == 1
        headed = margins.heads(split[0], split[1:30])
        # In a .txt file, commas are usually punctuation.
        telling = separator == "\t" or ending != ".txt"
        if headed and telling and (even or separator == "\t") and split[0] is rows[0]:
            return format
        most = 2 * len(split) > len(rows)
        bare = even and len(rows[0].cells) > 2 and not any(f"{separator} " in line for _, line in sample[:1])
        if (even and telling) or bare or (most and (separator == "\t" or (alike and headed))):
            doubt = doubt or format
    if doubt:
        raise BadRow(sample[0][0], f"this may be a table; give --format {doubt}, or {_LINES}")
    return None


def _has_records(start: str) -> bool:
    """Whether blank lines part blocks that repeat the same labels, or whose sentences run on from line to line."""
    blocks = [list(lines) for filled, lines in groupby(start.split("\n"), bool) if filled]
    labels = [{found[0] for line in block if (found := _LABEL.match(line))} for block in blocks]
    wrapped = [
        block
        for block in blocks
        if block[0][0].isupper()
        and block[-1].endswith(".")
        and any(len(a) > 50 and " " in a and a[-1] not in ".?!" and b[0].islower() for a, b in pairwise(block))
    ]
    return len(wrapped) > 1 or any(len(one & other) > 1 for one, other in pairwise(labels))

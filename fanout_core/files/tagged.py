"""References with a tag before each field: RIS, and its relatives from PubMed, Web of Science, EndNote and RefWorks."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from fanout_core.files.text import BadRow, Line, Row, quoted

_FRAME = {"FN", "VR", "EF", "ER"}
_LISTS = {"authors", "first_authors", "short_authors", "keywords", "mesh_terms", "author_full_name", "cited_references"}


@cache
def _rispy() -> Any:
    import rispy

    return rispy


def _parsed(fields: list[tuple[str, str]], names: dict[str, str]) -> dict[str, list[str]]:
    """A tag with no name keeps its own, where rispy would nest it, and one that repeats loses nothing."""
    mapping = {"TY": ""} | {f"_{tag}": names.get(tag, tag) for tag, _ in fields}
    parser = _rispy().RisParser(mapping=mapping, list_tags=list(mapping))
    parser.parse_line = lambda line: line.partition(" ")[::2]  # Its own takes only tags of two letters.
    [found] = parser.parse_lines(iter(["TY", *(f"_{tag} {value}" for tag, value in fields), "ER"]))
    return {name: values for name, values in found.items() if name}


@dataclass(frozen=True)
class Style:
    """`field` finds a line's tag and value. With `one_a_line`, a line with no tag is the next entry of a list."""

    start: re.Pattern[str]
    field: re.Pattern[str]
    names: Callable[[], dict[str, str]]
    has_end: bool = False
    one_a_line: bool = True

    def parse(self, record: list[Line]) -> Iterator[Row]:
        fields = [(tag, value) for tag, *parts in self._fields(record) if (value := " ".join(parts).strip())]
        found = _parsed(fields, self.names())
        yield record[0][0], {name: values if name in _LISTS else "; ".join(values) for name, values in found.items()}

    def _fields(self, record: list[Line]) -> list[list[str]]:
        """Each is a tag, and then the lines of its value."""
        fields: list[list[str]] = []
        lines = iter(record)
        for _, line in lines:
            if found := self.field.match(line):
                if self.has_end and found[1] == "ER":
                    break
                fields.append([found[1], line[found.end() :].strip()])
            elif line.strip():
                if self.one_a_line and self.names().get(fields[-1][0]) in _LISTS:
                    fields.append([fields[-1][0], line.strip()])
                else:
                    fields[-1].append(line.strip())
        else:
            if self.has_end:
                raise BadRow(record[0][0], "the record has no ER line to end it; the export may have been cut short")
        self.check_outside(lines)
        return fields

    def check_outside(self, lines: Iterable[Line]) -> None:
        """Databases put headings and links between records. A field there belongs to one that has lost its start."""
        for number, line in lines:
            if (found := self.field.match(line)) and found[1] in self.names() and found[1] not in _FRAME:
                raise BadRow(
                    number, f"{quoted(line.strip())} is outside any record; the record's first line is missing"
                )


def _names(pairs: str) -> Callable[[], dict[str, str]]:
    return cache(lambda: dict(pair.split("=") for pair in pairs.split()))


_PUBMED = _names(
    "PMID=pmid TI=title AB=abstract FAU=authors AU=short_authors CN=group_authors AD=author_address DP=date "
    "JT=journal TA=journal_abbreviation VI=volume IP=issue PG=pages IS=issn LA=language PT=publication_type "
    "MH=mesh_terms OT=keywords AID=article_ids LID=location_ids PMC=pmcid BTI=book_title SO=source"
)
_ENDNOTE = _names(
    "0=type_of_reference T=title A=authors D=year J=journal B=secondary_title X=abstract R=doi K=keywords V=volume "
    "N=issue P=pages U=urls I=publisher C=place_published E=editors G=language M=accession_number Z=notes 8=date "
    "@=issn +=author_address"
)
_REFWORKS = _names(
    "RT=type_of_reference T1=title A1=authors YR=year JF=journal AB=abstract DO=doi K1=keywords VO=volume IS=issue "
    "SP=start_page OP=end_page SN=issn PB=publisher LA=language UL=urls AD=author_address ID=id"
)
_TWO_LETTERS = re.compile(r"([A-Z][A-Z0-9])(?: |$)")
_RIS = re.compile(r"([A-Z][A-Z0-9]{1,3})[ \xa0]{1,2}[-–](?:\s|$)")

STYLES = (
    Style(re.compile(r"TY\s{1,2}[-–]\s"), _RIS, lambda: _rispy().TAG_KEY_MAPPING, has_end=True),
    Style(re.compile(r"PMID[-–]\s\d"), re.compile(r"(?=.{4}[-–])([A-Z][A-Z0-9]+)\s*[-–]"), _PUBMED, one_a_line=False),
    Style(re.compile(r"PT [A-Z]\s*$"), _TWO_LETTERS, lambda: _rispy().WokParser.DEFAULT_MAPPING, has_end=True),
    Style(re.compile(r"%0 \w"), re.compile(r"%(\S)(?: |$)"), _ENDNOTE),
    Style(re.compile(r"RT (Journal|Book|Conference|Dissertation|Report|Generic|Web Page)\b"), _TWO_LETTERS, _REFWORKS),
)

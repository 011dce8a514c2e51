"""BibTeX entries, with their LaTeX as plain text."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any

from fanout_core.files.text import BadRow, Line, Row, quoted

_ADDRESSES = {"url", "doi", "file", "eprint"}
_AND = re.compile(r"\s+and\s+(?![^{}]*\})")
_PART = r'"[^"]*"|\{[^{}]*\}|[\w:.-]+'
_JOINED = re.compile(rf"(?:{_PART})(?:\s*#\s*(?:{_PART}))+")


class Style:
    """One file's reader, which remembers its @string abbreviations."""

    start = re.compile(r"\s*@[A-Za-z]+\s*(\{|\(\s*[^\s,()]+\s*[,=])")

    def __init__(self) -> None:
        self._strings: dict[str, str] = {}

    def parse(self, record: list[Line]) -> Iterator[Row]:
        from bibtexparser.entrypoint import parse_string

        library = parse_string("".join(line for _, line in record), parse_stack=[])
        for block in library.failed_blocks:
            cause = "has a field twice" if block.ignore_error_block else "lacks a brace, a quote or a comma"
            raise BadRow(record[0][0] + (block.start_line or 0), f"the entry {quoted(block.raw)} {cause}")
        self._strings |= {string.key.lower(): self._text(string.value) for string in library.strings}
        for entry in library.entries:
            fields = {field.key.lower(): self._text(field.value) for field in entry.fields}
            values = {name: _value(name, text) for name, text in fields.items()}
            own = {"citation_key": entry.key, "type_of_reference": entry.entry_type}
            yield record[0][0] + (entry.start_line or 0), own | values

    def check_outside(self, lines: Iterable[Line]) -> None:
        """What is outside an entry is a comment."""

    def _text(self, raw: str) -> str:
        parts = re.findall(_PART, raw) if _JOINED.fullmatch(raw) else [raw]
        return "".join(part[1:-1] if part[:1] in '{"' else self._strings.get(part.lower(), part) for part in parts)


def _value(name: str, latex: str) -> str | list[str]:
    if name in _ADDRESSES:
        return re.sub(r"\\(?=[_%&#])|[{}]", "", latex).strip()
    if name in ("author", "keywords"):
        parts = _AND.split(latex) if name == "author" else latex.split(";" if ";" in latex else ",")
        return [text for part in parts if (text := _plain(part))]
    return _plain(latex)


def _plain(latex: str) -> str:
    if "\\" not in latex:
        return " ".join((latex if "$" in latex else re.sub("[{}]", "", latex)).split())
    # Databases write "50% of", "~5 mg" and "$6", where LaTeX would see a comment, a space and a formula.
    latex = re.sub(r"(?<![\w.\\])~", r"\\textasciitilde{}", re.sub(r"(?<!\\)([%&])", r"\\\1", latex))
    if len(re.findall(r"(?<!\\)\$", latex)) % 2:
        latex = re.sub(r"(?<!\\)\$", r"\\$", latex)
    latex = latex.replace(r"\textsuperscript{", "^{").replace(r"\textsubscript{", "{")
    # A command may lack its arguments. The text then stays as it was written.
    with suppress(LookupError, AttributeError, TypeError, ValueError, RecursionError):
        latex = _converter().latex_to_text(latex)
    return " ".join(latex.split())


@cache
def _converter() -> Any:
    from pylatexenc import latex2text

    context = latex2text.get_default_latex_context_db()
    signs = {"textless": "<", "textgreater": ">", "textasciitilde": "~"}
    styles = ("it", "bf", "em", "rm", "sc", "tt", "relax")
    macros = [latex2text.MacroTextSpec(name, sign) for name, sign in (signs | dict.fromkeys(styles, "")).items()]
    context.add_context_category("references", macros=macros, prepend=True)
    # Left out, an unknown command could change what a number means.
    context.set_unknown_macro_spec(latex2text.MacroTextSpec("", lambda node: node.latex_verbatim().strip() + " "))
    return latex2text.LatexNodes2Text(context, math_mode="verbatim")

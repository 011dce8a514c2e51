"""The text of a Word file, from every place that holds some.

Converters leave out headers, text boxes, equations or tracked insertions, so this reads the XML itself.
"""

import posixpath
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lxml import etree

from fanout_core.documents import marks
from fanout_core.documents.equations import local_name, office_math
from fanout_core.documents.symbols import UNKNOWN, from_symbols, symbol_font
from fanout_core.documents.values import PICTURES
from fanout_core.model.errors import PermanentError

# The parts that the body refers to, in the order in which their text follows it.
_OTHER_PARTS = ("footnotes", "endnotes", "diagramData", "chart", "comments", "header", "footer")
# Properties, text that was deleted or moved away, and the second copy of a text box that is kept for old programs.
_SKIPPED = {"pPr", "rPr", "del", "moveFrom", "Fallback"}
_CHARACTERS = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
_OFF = ("0", "false", "off")
_WIDEST_TABLE = 64  # Word allows 63 columns.
_DAMAGE = (zipfile.BadZipFile, zlib.error, etree.LxmlError, LookupError, ValueError, AttributeError, TypeError)

Look = dict[str, str]


def word_text(path: Path) -> tuple[str, list[bytes]]:
    """The text, and the pictures in the body.

    The body reads with all changes accepted. Then come notes, diagrams, charts, comments, headers and footers.
    """
    try:
        with zipfile.ZipFile(path) as package:
            parser = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True)

            def read(name: str) -> Any:
                with package.open(name) as part:
                    return etree.parse(part, parser).getroot()

            def related(part: str, *kinds: str) -> dict[str, str]:
                folder, name = posixpath.split(part)
                listing = posixpath.join(folder, "_rels", f"{name}.rels")
                links = list(read(listing)) if listing in package.namelist() else []
                return {
                    posixpath.normpath(posixpath.join("/", folder, link.get("Target"))).lstrip("/"): link.get("Id")
                    for kind in kinds
                    for link in links
                    if link.get("Type").endswith(f"/{kind}") and link.get("TargetMode") != "External"
                }

            [name] = related("", "officeDocument")
            if related(name, "aFChunk"):
                raise PermanentError("the Word file wraps another document: open it in Word and save it again")
            body, reader = read(name), _Reader([style for part in related(name, "styles") for style in read(part)])
            texts = [reader.text(body, {}), *(reader.text(read(part), {}) for part in related(name, *_OTHER_PARTS))]
            media = {link: part for part, link in related(name, "image").items() if part.lower().endswith(PICTURES)}
            shown = (_value(each, "embed") or _value(each, "id") for each in body.iter("{*}blip", "{*}imagedata"))
            pictures = [package.read(media[link]) for link in dict.fromkeys(shown) if link in media]
    except (*_DAMAGE, RuntimeError, EOFError):
        raise PermanentError("the file is corrupt or password-protected, or is not a Word file") from None
    # Each section repeats its header.
    return "\n\n".join(dict.fromkeys(filter(None, map(marks.tidy, texts)))), pictures


class _Reader:
    def __init__(self, styles: list[Any]) -> None:
        self._styles = {_value(style, "styleId"): style for style in styles}
        self._looks: dict[str | None, Look] = {None: {}}

    def text(self, element: Any, look: Look) -> str:
        """`look` is what the paragraph's style says of its runs."""
        match name := local_name(element):
            case "t":
                return str(element.text or "")
            case "r":
                return self._run(element, look)
            case "p":
                return self._inside(element, self._style(_value(element.find("{*}pPr/{*}pStyle")))) + "\n"
            case "tr":
                return self._row(element)
            case "v":
                return f"{element.text or ''}\n"
            case "txbxContent":
                return "\n" + self._inside(element, {})
            case "sym":
                code, font = chr(int(_value(element, "char") or "FFFD", 16)), symbol_font(_value(element, "font") or "")
                return from_symbols(code, font) if font else UNKNOWN if "\uf000" <= code <= "\uf0ff" else code
            case "oMath":
                return marks.equation(office_math(element))
            case "ffData":
                return _form_field(element)
            case "footnoteReference" | "endnoteReference" | "footnote" | "endnote":
                # Those with a type only draw the line above the notes.
                label = f"[{name.removesuffix('Reference')} {_value(element, 'id')}]"
                return (label if _value(element, "type") in (None, "normal") else "") + self._inside(element, {})
        return "" if name in _SKIPPED else _CHARACTERS.get(name) or self._inside(element, look)

    def _inside(self, element: Any, look: Look) -> str:
        return "".join([self.text(child, look) for child in element])

    def _run(self, run: Any, look: Look) -> str:
        own = _look_of(run)
        look = look | self._style(own.get("rStyle")) | own
        if look.get("vanish", "0") not in _OFF:
            return ""
        font = symbol_font(look.get("rFonts", ""))
        text = "".join(
            from_symbols(child.text or "", font) if font and local_name(child) == "t" else self.text(child, {})
            for child in run
        )
        if "\n" in text.strip():
            return text
        # In half points. Word also shifts a run by a little to line it up with a picture.
        shift = float(position) if (position := look.get("position", "")).lstrip("-").isdigit() else 0
        if look.get("vertAlign") == "superscript" or (shift >= 4 and len(text) < 20):
            text = marks.marked(text, marks.RAISED)
        elif look.get("vertAlign") == "subscript" or (shift <= -4 and len(text) < 20):
            text = marks.marked(text, marks.LOWERED)
        struck = any(look.get(kind, "0") not in _OFF for kind in ("strike", "dstrike"))
        return marks.marked(text, marks.STRUCK) if struck else text

    def _style(self, name: str | None) -> Look:
        if name not in self._looks:
            self._looks[name] = {}  # A style may be based on itself.
            if (style := self._styles.get(name)) is not None:
                self._looks[name] = self._style(_value(style.find("{*}basedOn"))) | _look_of(style)
        return self._looks[name]

    def _row(self, row: Any) -> str:
        if row.find("{*}trPr/{*}del") is not None:
            return ""
        cells = [""] * _count(row.find("{*}trPr/{*}gridBefore"))
        for cell in _cells(row):
            cells += [self._inside(cell, {})] + [""] * (_count(cell.find("{*}tcPr/{*}gridSpan")) - 1)
        # A table of one column is a frame around paragraphs.
        return cells[0] if len(cells) == 1 else marks.table_row(cells)


def _cells(element: Any) -> Iterator[Any]:
    """A row's cells, some of which may be wrapped in a content control."""
    for child in element:
        yield from [child] if local_name(child) == "tc" else _cells(child)


def _look_of(element: Any) -> Look:
    look = {}
    for each in element.iterfind("{*}rPr/*"):
        if (name := local_name(each)) != "rFonts":
            look[name] = _value(each) or "1"
        elif font := _value(each, "ascii") or _value(each, "asciiTheme"):
            look[name] = font
    return look


def _form_field(field: Any) -> str:
    """A box or a list of the older kind, whose state is in no text."""
    if (box := field.find("{*}checkBox")) is not None:
        states = [*box.iterfind("{*}checked"), *box.iterfind("{*}default")]
        return marks.TICKED if states and _value(states[0]) not in _OFF else marks.UNTICKED
    entries = [_value(entry) or "" for entry in field.iterfind("{*}ddList/{*}listEntry")]
    chosen = [*field.iterfind("{*}ddList/{*}result"), *field.iterfind("{*}ddList/{*}default"), None][0]
    return "".join(entries[_count(chosen) :][:1])


def _count(element: Any) -> int:
    return min(int(_value(element) or 0), _WIDEST_TABLE)


def _value(element: Any, name: str = "val") -> str | None:
    """An attribute, in the namespace of either edition of the format."""
    attributes = () if element is None else element.items()
    return next((value for key, value in attributes if key.rpartition("}")[2] == name), None)

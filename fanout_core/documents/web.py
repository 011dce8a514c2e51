"""The text of an HTML page."""

import base64
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from xml.etree.ElementTree import Element, SubElement

from lxml import etree

from fanout_core.documents import marks
from fanout_core.documents.equations import local_name, mathml
from fanout_core.documents.styles import Style, styles_of
from fanout_core.documents.symbols import from_symbols, symbol_font

_UNSEEN = {"script", "style", "template", "datalist"}
_BLOCK_NAMES = """address article aside blockquote br caption dd details div dl dt fieldset figcaption figure footer
    form h1 h2 h3 h4 h5 h6 header hr legend li main nav ol p pre section summary table text textarea title tr ul"""
_BLOCKS = set(_BLOCK_NAMES.split())
# Browsers nest no deeper either.
_DEEPEST = 200
_MOST_COLUMNS = 1000


def html_text(html: str) -> tuple[str, list[bytes]]:
    """What a browser shows, with a line for each block, and the pictures that the file itself holds."""
    # Read as events: lxml's own tree drops what is nested deeply or follows the closing tag.
    parser = etree.HTMLParser(target=_Tree(), encoding="utf-8", huge_tree=True)
    top = etree.fromstring(html.encode(), parser) if html.strip() else Element("html")
    reader = _Reader(styles_of(top))
    reader.read(top, {})
    return marks.tidy("".join(reader.pieces)), reader.pictures


class _Tree:
    def __init__(self) -> None:
        self._open = [Element("page")]

    def start(self, tag: str, attributes: Mapping[str, str]) -> None:
        self._open.append(SubElement(self._open[:_DEEPEST][-1], tag, dict(attributes)))

    def end(self, tag: str) -> None:
        self._open.pop()

    def data(self, text: str) -> None:
        # Below the deepest level, elements stand side by side, and only code keeps its text inside it.
        parent = self._open[-1] if self._open[-1].tag in _UNSEEN else self._open[:_DEEPEST][-1]
        if len(parent):
            parent[-1].tail = (parent[-1].tail or "") + text
        else:
            parent.text = (parent.text or "") + text

    def close(self) -> Element:
        return self._open[0]


@dataclass
class _Reader:
    styles: dict[Element, Style]
    pieces: list[str] = field(default_factory=lambda: ["\n"])
    pictures: list[bytes] = field(default_factory=list)

    def read(self, element: Element, inherited: Style) -> None:
        tag, own = element.tag, self.styles.get(element, {})
        if not self._is_shown(element):
            return
        style = inherited | {name: own[name] for name in ("font-family", "visibility", "white-space") if name in own}
        self._break_at(tag)
        start = len(self.pieces)
        if tag == "table":
            self._table(element, style)
        elif local_name(element) == "math":
            self._write(marks.equation(mathml(element)), style | {"font-family": ""})
        elif tag in ("img", "input", "select"):
            self._write(f" {self._stand_in(element)} ", style)
        else:
            self._inside(element, style)
        for mark in _marks_of(own):
            self.pieces[start:] = [re.sub("[^\n\t]+", lambda run: marks.marked(run[0], mark), self._since(start))]  # noqa: B023
        if tag == "button":
            self._write(" ", style)
        self._break_at(tag)

    def _is_shown(self, element: Element) -> bool:
        # A script shows a page that starts out hidden as a whole.
        hidden = self.styles.get(element, {}).get("display") == "none" and element.tag not in ("html", "body")
        return not hidden and element.tag not in _UNSEEN

    def _inside(self, element: Element, style: Style) -> None:
        self._write(element.text, style)
        for child in element:
            self.read(child, style)
            self._write(child.tail, style)

    def _since(self, start: int) -> str:
        return "".join(self.pieces[start:])

    def _write(self, text: str | None, style: Style) -> None:
        if not text or style.get("visibility") in ("hidden", "collapse"):
            return
        if not style.get("white-space", "").startswith("pre"):
            text = re.sub(r"[ \t\r\n\f]+", " ", text)
            text = text.lstrip(" ") if self.pieces[-1].endswith(("\n", " ")) else text
        if font := symbol_font(style.get("font-family", "").partition(",")[0]):
            text = from_symbols(text, font)
        if text:
            self.pieces.append(text)

    def _break_at(self, tag: str) -> None:
        if tag in _BLOCKS and not self.pieces[-1].endswith("\n"):
            self.pieces.append("\n")

    def _stand_in(self, element: Element) -> str:
        """A picture's description, or what a field of a form holds."""
        kind = element.get("type", "").lower()
        if element.tag == "img":
            if found := re.match(r"data:image/(?:png|jpe?g|tiff);base64,", element.get("src", "")):
                with suppress(ValueError):
                    self.pictures.append(base64.b64decode(found.string[found.end() :]))
            return element.get("alt", "")
        if element.tag == "select":
            options = list(element.iter("option"))
            chosen = [each for each in options if "selected" in each.attrib]
            shown = chosen if "multiple" in element.attrib else chosen[-1:] or options[:1]
            return "; ".join("".join(each.itertext()).strip() for each in shown)
        if kind in ("checkbox", "radio"):
            return marks.TICKED if "checked" in element.attrib else marks.UNTICKED
        return "" if kind in ("hidden", "password") else element.get("value", "")

    def _table(self, table: Element, style: Style) -> None:
        self._write(table.text, style)
        covered: dict[int, int] = {}  # For each column, how many more rows a cell above takes.
        for part in self._parts(table, "tr", style):
            cells: list[str] = []
            for cell in self._parts(part, "td th", style):
                while covered.get(len(cells)):
                    cells.append("")
                start = len(self.pieces)
                self.pieces.append("\n")
                self.read(cell, style)
                text = self._since(start)
                del self.pieces[start:]
                for mark in _marks_of(self.styles.get(part, {})):
                    text = marks.marked(text.strip(), mark)
                for _ in range(min(_span(cell, "colspan") or 1, _MOST_COLUMNS)):
                    covered[len(cells)] = _span(cell, "rowspan") or len(table) + 2**16
                    cells.append(text)
                    text = ""
            cells += [""] * (max((at + 1 for at, rows in covered.items() if rows), default=0) - len(cells))
            covered = {at: rows - 1 for at, rows in covered.items() if rows > 1}
            self._break_at("tr")
            # Older pages lay themselves out with tables, whose cells hold paragraphs and other tables.
            if len(cells) == 1 or any("\t" in each or (len(each) > 1000 and "\n" in each.strip()) for each in cells):
                self.pieces += [each.strip("\n") + "\n" for each in cells if each.strip()]
            elif cells:
                self.pieces.append(marks.table_row(cells))

    def _parts(self, element: Element, tags: str, style: Style) -> Iterator[Element]:
        """The rows or the cells in an element. Whatever else it holds, such as a caption, is read on the way."""
        for child in filter(self._is_shown, element):
            if child.tag in tags.split():
                yield child
            elif child.tag in ("thead", "tbody", "tfoot", "form"):
                self._write(child.text, style)
                yield from self._parts(child, tags, style)
            else:
                self.read(child, style)
            self._write(child.tail, style)


def _span(cell: Element, name: str) -> int:
    found = re.match(r"\s*(\d{1,9})", cell.get(name, ""))
    return int(found[1]) if found else 1


def _marks_of(style: Style) -> Iterator[str]:
    shift = style.get("vertical-align", "")
    if (
        style.get("position") == "relative"
        and "font-size" in style
        and re.match(r"-?[\d.]*[1-9]", style.get("top", ""))
    ):
        shift = "super" if style["top"].startswith("-") else "sub"  # How Word and many style sheets do it.
    if shift in ("super", "sub"):
        yield marks.RAISED if shift == "super" else marks.LOWERED
    if "line-through" in style.get("text-decoration", "") + style.get("text-decoration-line", ""):
        yield marks.STRUCK

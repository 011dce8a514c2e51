"""What a PDF's page draws beside its letters, as far as that changes what they say."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pypdfium2 import PdfMatrix, raw

from fanout_core.documents.symbols import symbol_font

Box = tuple[float, float, float, float]  # Left, bottom, right and top.

_THIN = 2.5  # Points.
_DEEPEST = 15


@dataclass
class Drawing:
    """Pieces of text are named by the address of their object."""

    pictures: list[Box] = field(default_factory=list)
    rules: list[Box] = field(default_factory=list)
    bars: list[Box] = field(default_factory=list)  # Upright lines, as `rules` are level ones.
    pixels: tuple[float, float] = (0, 0)  # For each point across and up the page, in the last picture.
    curves: int = 0
    has_text_layer: bool = False
    hidden: set[int | None] = field(default_factory=set)
    symbols: dict[int | None, str] = field(default_factory=dict)
    # Where the hidden pieces and the symbols are.
    special: list[Box] = field(default_factory=list)


def address(pointer: Any) -> int | None:
    return ctypes.addressof(pointer.contents) if pointer else None


def quick(function: Any) -> Callable[..., int]:
    """One of PDFium's functions, without the checks of its arguments, which take longer than it does."""
    unchecked = ctypes.PYFUNCTYPE(ctypes.c_int)(ctypes.cast(function, ctypes.c_void_p).value or 0)
    unchecked.argtypes = None  # type: ignore[assignment]
    return unchecked


_kind, _bounds = quick(raw.FPDFPageObj_GetType), quick(raw.FPDFPageObj_GetBounds)
_mode, _fill = quick(raw.FPDFTextObj_GetTextRenderMode), quick(raw.FPDFPageObj_GetFillColor)


def drawing_of(page: Any) -> Drawing:
    walk = _Walk()
    walk.visit([raw.FPDFPage_GetObject(page, index) for index in range(raw.FPDFPage_CountObjects(page))], None, 0)
    drawing = walk.drawing
    for piece, box, is_white in walk.unpainted:
        # White shows on a colour. Unpainted text on a picture is what an earlier OCR read there.
        if any(_holds(each, box) for each in drawing.pictures):
            drawing.has_text_layer |= not is_white
        elif not (is_white and any(_holds(each, box) for each in walk.colours)):
            drawing.hidden.add(piece)
            drawing.special.append(box)
    return drawing


def _holds(outer: Box, inner: Box) -> bool:
    return outer[0] <= (inner[0] + inner[2]) / 2 <= outer[2] and outer[1] <= (inner[1] + inner[3]) / 2 <= outer[3]


class _Walk:
    def __init__(self) -> None:
        self.drawing = Drawing()
        self.colours: list[Box] = []
        self.unpainted: list[tuple[int | None, Box, bool]] = []
        self._fonts: dict[int | None, str | None] = {}
        self._edges, self._colour = (ctypes.c_float * 4)(), (ctypes.c_uint * 4)()
        self._to_edges = [ctypes.byref(self._edges, 4 * place) for place in range(4)]
        self._to_colour = [ctypes.byref(self._colour, 4 * place) for place in range(4)]

    def visit(self, objects: list[Any], matrix: Any, depth: int) -> None:
        for each in objects:
            kind = _kind(each)
            if kind == raw.FPDF_PAGEOBJ_TEXT:
                self._text(each, matrix)
            elif kind == raw.FPDF_PAGEOBJ_PATH:
                self._path(each, matrix)
            elif kind == raw.FPDF_PAGEOBJ_IMAGE:
                self._picture(each, matrix)
            elif kind == raw.FPDF_PAGEOBJ_SHADING:
                self.colours.append(self._box(each, matrix))
            elif kind == raw.FPDF_PAGEOBJ_FORM and depth < _DEEPEST:
                raw.FPDFPageObj_GetMatrix(each, own := raw.FS_MATRIX())
                inner = [raw.FPDFFormObj_GetObject(each, at) for at in range(raw.FPDFFormObj_CountObjects(each))]
                self.visit(inner, PdfMatrix.from_raw(own).multiply(matrix or PdfMatrix()), depth + 1)

    def _box(self, shape: Any, matrix: Any) -> Box:
        _bounds(shape, *self._to_edges)
        left, bottom, right, top = self._edges[:]
        return matrix.on_rect(left, bottom, right, top) if matrix else (left, bottom, right, top)

    def _picture(self, picture: Any, matrix: Any) -> None:
        self.drawing.pictures.append(box := self._box(picture, matrix))
        raw.FPDFImageObj_GetImagePixelSize(picture, across := ctypes.c_uint(), up := ctypes.c_uint())
        raw.FPDFPageObj_GetMatrix(picture, own := raw.FS_MATRIX())
        whole = PdfMatrix.from_raw(own).multiply(matrix or PdfMatrix())
        across, up = (across, up) if abs(whole.a) >= abs(whole.b) else (up, across)
        self.drawing.pixels = across.value / max(box[2] - box[0], 1), up.value / max(box[3] - box[1], 1)

    def _text(self, piece: Any, matrix: Any) -> None:
        mode = _mode(piece)
        if mode == raw.FPDF_TEXTRENDERMODE_INVISIBLE:
            self.unpainted.append((address(piece), self._box(piece, matrix), False))
        elif mode == raw.FPDF_TEXTRENDERMODE_FILL and _fill(piece, *self._to_colour):
            red, green, blue, alpha = self._colour[:]
            if not alpha or (red > 250 and green > 250 and blue > 250):
                self.unpainted.append((address(piece), self._box(piece, matrix), alpha > 0))
        font = raw.FPDFTextObj_GetFont(piece)
        if (key := address(font)) not in self._fonts:
            raw.FPDFFont_GetBaseFontName(font, name := ctypes.create_string_buffer(256), 256)
            self._fonts[key] = symbol_font(name.value.decode("latin-1"))
        if symbols := self._fonts[key]:
            self.drawing.symbols[address(piece)] = symbols
            self.drawing.special.append(self._box(piece, matrix))

    def _path(self, path: Any, matrix: Any) -> None:
        box = self._box(path, matrix)
        if box[3] - box[1] <= _THIN + 1:
            if box[2] - box[0] > _THIN:
                self.drawing.rules.append(box)
        elif box[2] - box[0] <= _THIN:
            self.drawing.bars.append(box)
        else:
            segments = raw.FPDFPath_CountSegments(path)
            self.drawing.curves += segments if segments > 8 else 0
            # A pattern has no one colour, and counts as a colour.
            known = _fill(path, *self._to_colour)
            raw.FPDFPath_GetDrawMode(path, filled := ctypes.c_int(), stroked := ctypes.c_int())
            is_white = known and min(self._colour[:3]) > 250
            if (filled.value and not is_white) or (stroked.value and segments < 4):
                self.colours.append(box)

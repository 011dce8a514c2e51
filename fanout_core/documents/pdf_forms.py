"""What is written on a PDF's page and is no part of it: the values of a form, typed notes, and lines through words."""

import ctypes
from collections.abc import Callable
from typing import Any

from pypdfium2 import raw

from fanout_core.documents.cells import Word
from fanout_core.documents.marks import TICKED, UNTICKED
from fanout_core.documents.pdf_drawing import Box
from fanout_core.documents.pdf_words import turned_box

_SIZE = 12.0  # Points. A field is taken to hold type of this size.
_UNSEEN = raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW
_PASSWORD = 1 << 13


def annotations_of(page: Any, form: Any) -> tuple[list[Word], list[Box]]:
    """The values, and the lines that strike text out."""
    values, lines = [], []
    turn = page.get_rotation() // 90
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        note = raw.FPDFPage_GetAnnot(page, index)
        try:
            kind = None if raw.FPDFAnnot_GetFlags(note) & _UNSEEN else raw.FPDFAnnot_GetSubtype(note)
            text = ""
            if kind == raw.FPDF_ANNOT_WIDGET and form:
                text = _field(form, note)
            elif kind == raw.FPDF_ANNOT_FREETEXT:
                text = _string(raw.FPDFAnnot_GetStringValue, note, b"Contents")
            elif kind == raw.FPDF_ANNOT_STRIKEOUT:
                lines += _lines(note)
            if text.strip():
                raw.FPDFAnnot_GetRect(note, rect := raw.FS_RECTF())
                left, right = sorted((rect.left, rect.right))
                bottom, top = sorted((rect.bottom, rect.top))
                left, bottom, right, top = turned_box((left, bottom, right, top), turn)
                # One line is centred in its field, and several start at the top.
                y = max((bottom + top) / 2, top - _SIZE) - 0.3 * _SIZE
                values.append(Word(" ".join(text.split()), left, right, y, _SIZE, turn, exact=False))
        finally:
            raw.FPDFPage_CloseAnnot(note)
    return values, lines


def _field(form: Any, widget: Any) -> str:
    kind = raw.FPDFAnnot_GetFormFieldType(form, widget)
    if kind in (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON):
        return TICKED if raw.FPDFAnnot_IsChecked(form, widget) else UNTICKED
    if kind in (raw.FPDF_FORMFIELD_COMBOBOX, raw.FPDF_FORMFIELD_LISTBOX):
        # The value of a choice may be a code, and its label is what is shown.
        options = range(raw.FPDFAnnot_GetOptionCount(form, widget))
        if chosen := [each for each in options if raw.FPDFAnnot_IsOptionSelected(form, widget, each)]:
            return "; ".join(_string(raw.FPDFAnnot_GetOptionLabel, form, widget, each) for each in chosen)
    elif kind != raw.FPDF_FORMFIELD_TEXTFIELD or raw.FPDFAnnot_GetFormFieldFlags(form, widget) & _PASSWORD:
        return ""
    return _string(raw.FPDFAnnot_GetFormFieldValue, form, widget)


def _lines(note: Any) -> list[Box]:
    lines = []
    for index in range(raw.FPDFAnnot_CountAttachmentPoints(note)):
        raw.FPDFAnnot_GetAttachmentPoints(note, index, corners := raw.FS_QUADPOINTSF())
        across, up = (corners.x1, corners.x2, corners.x3, corners.x4), (corners.y1, corners.y2, corners.y3, corners.y4)
        lines.append((min(across), min(up), max(across), max(up)))
    return lines


def _string(get: Callable[..., int], *arguments: Any) -> str:
    size = get(*arguments, None, 0)
    get(*arguments, ctypes.cast(buffer := ctypes.create_string_buffer(size), ctypes.POINTER(raw.FPDF_WCHAR)), size)
    return buffer.raw.decode("utf-16-le", "replace").rstrip("\0")

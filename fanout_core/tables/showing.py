"""Small tables for a person, as text and as HTML. Users' text is never read as markup or as control codes."""

import html
from collections.abc import Sequence

from rich.cells import cell_len, set_cell_size

from fanout_core.model.encoding import dumps

Rows = Sequence[Sequence[object]]  # The first has the headings.

_LONGEST_CELL = 60


def brief(value: object) -> str:
    text = "" if value is None else dumps(value) if isinstance(value, list | dict | bool) else str(value)
    text = text if len(text) <= _LONGEST_CELL else text[: _LONGEST_CELL - 3] + "..."
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def as_text(rows: Rows) -> str:
    cells = [[brief(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(set_cell_size, row, widths)).rstrip() for row in cells)


def as_html(rows: Rows) -> str:
    def line(tag: str, row: Sequence[object]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(brief(cell))}</{tag}>" for cell in row) + "</tr>"

    body = "".join(line("td", row) for row in rows[1:])
    # Jupyter would set what stands between two dollar signs as mathematics.
    start = '<table class="tex2jax_ignore mathjax_ignore">'
    return f"{start}<thead>{line('th', rows[0])}</thead><tbody>{body}</tbody></table>"


def paragraph(text: str) -> str:
    return f'<p class="tex2jax_ignore mathjax_ignore">{html.escape(text)}</p>'

"""Fonts that draw a symbol in a Latin letter's place. A file stores that letter's code, or the code plus 0xF000."""

import re
from functools import lru_cache

UNKNOWN = "\ufffd"


def _table(*rows: tuple[int, str]) -> dict[int, str]:
    return {start + offset: symbol for start, symbols in rows for offset, symbol in enumerate(symbols)}


_FONTS = {
    "symbol": _table(
        (0x21, "!∀#∃%&∋()∗+,−./0123456789:;<=>?"),
        (0x40, "≅ΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ[∴]⊥_"),
        (0x60, "‾αβχδεφγηιϕκλμνοπθρστυϖωξψζ{|}∼"),
        (0xA0, "€ϒ′≤⁄∞ƒ♣♦♥♠↔←↑→↓°±″≥×∝∂•÷≠≡≈…⏐⎯↵"),
        (0xC0, "ℵℑℜ℘⊗⊕∅∩∪⊃⊇⊄⊂⊆∈∉∠∇®©™∏√⋅¬∧∨⇔⇐⇑⇒⇓"),
        (0xE0, "◊⟨®©™∑⎛⎜⎝⎡⎢⎣⎧⎨⎩⎪"),
        (0xF1, "⟩∫⌠⎮⌡⎞⎟⎠⎤⎥⎦⎫⎬⎭"),
    ),
    # Of the pictures in these fonts, those that are used as ticks, boxes, bullets and arrows.
    "wingdings": _table(
        (0x28, "☎✆✉✉"),
        (0x43, "👍👎☜☞"),
        (0x4A, "☺😐☹"),
        (0x6C, "●○■□☐☐☐☐♦♦◆❖♦☒"),
        (0x81, "①②③④⑤⑥⑦⑧⑨⑩"),
        (0x8C, "❶❷❸❹❺❻❼❽❾❿"),
        (0x9E, "·•▪○○○◉◎○▪☐"),
        (0xAB, "★"),
        (0xD7, "⮘➢⮙⮛"),
        (0xDF, "←→↑↓↖↗↙↘←→↑↓↖↗↙↘⇦⇨⇧⇩⬄⇳"),
        (0xFB, "✗✓☒☑"),
    ),
    "wingdings2": _table((0x4F, "✗✓☒☑☒☒"), (0x97, "•●○○"), (0xA1, "■■☐")),
    "wingdings3": _table((0x66, "←→↑↓"), (0x70, "▲▼△▽◀▶◁▷"), (0x7D, "▶")),
    "webdings": _table((0x33, "◀▶▲▼"), (0x3D, "●"), (0x61, "✓"), (0x63, "☐"), (0x67, "■"), (0x6E, "●"), (0x72, "✗")),
    "zapfdingbats": _table((0x33, "✓✔✕✖✗✘"), (0x48, "★"), (0x6C, "●❍■❏❐❑❒▲▼◆❖"), (0xD4, "➔→↔↕")),
}
_NAME = re.compile(r"(?:[a-z]{6}\+)?(symbol|wingdings[23]?|webdings|zapfdingbats)(?:mt|regular|bold|italic|identityh)*")


@lru_cache(1024)
def symbol_font(name: str) -> str | None:
    """Which of these fonts a name means, if any."""
    found = _NAME.fullmatch(re.sub(r"[\s,'\"-]", "", name.lower()))
    return found[1] if found else None


def from_symbols(text: str, font: str, *, letters_only: bool = False) -> str:
    """What the font draws. With `letters_only`, a code that is a sign already, such as ±, is taken at its word."""

    def drawn(character: str) -> str:
        code = ord(character)
        if 0xF020 <= code <= 0xF0FF:
            code -= 0xF000
        elif code > 0xFF or character.isspace() or (letters_only and character in "±×÷°·µ¬®©"):
            return character
        return " " if code == 0x20 else _FONTS[font].get(code, UNKNOWN)

    return "".join(map(drawn, text))

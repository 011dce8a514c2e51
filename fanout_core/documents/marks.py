"""How plain text spells what a page shows by position or by a line: every format's parser marks it in the same way."""

import re

# Noncharacters, which Unicode keeps for a program's own use.
RAISED, LOWERED, STRUCK = "\ufdd0\ufdd1", "\ufdd2\ufdd3", "\ufdd4\ufdd5"
TICKED, UNTICKED = "☒", "☐"

_ANY = re.compile("[\ufdd0-\ufdd5]")
_SEAM = re.compile("|".join(f"{mark[1]}( *){mark[0]}" for mark in (RAISED, LOWERED, STRUCK)))
_INNERMOST = re.compile("([\ufdd0\ufdd2\ufdd4])([^\ufdd0-\ufdd5]*)[\ufdd1\ufdd3\ufdd5]")
# These mean the same on the line: 1st, Acme®, p<0.05*.
_AS_IT_IS = re.compile(r"st|nd|rd|th|er|re|ère|ème|[^\w+-]+|\[[^\]]*\]")
_ONE_TERM = re.compile(r"[-+]?(\d+([.,]\d+)*|[^\W\d]+)|\d*[-+]|\([^()]*\)")
_OPERAND = re.compile(r"√?(\d+([.,]\d+)*|[^\W\d]|\([^()]*\))")
_MINUS = str.maketrans("–−‐‑", "----")


def marked(text: str, mark: str) -> str:
    return f"{mark[0]}{text}{mark[1]}" if text.strip() else text


def fraction(above: str, below: str) -> str:
    """With a space before it, so that two and a half is not 21/2."""
    return f" {operand(above)}/{operand(below)} "


def operand(text: str) -> str:
    """In brackets, unless it is one number or one letter."""
    return text.strip() if _OPERAND.fullmatch(text.strip()) else f"({text.strip()})"


def root(text: str, degree: str = "") -> str:
    return operand(text) + marked(f"1/{operand(degree)}", RAISED) if degree.strip() else f"√{operand(text)} "


def equation(text: str) -> str:
    """Without the spaces that its parts have put around themselves, where nothing needs them."""
    return re.sub(r"(?<=[(\[{ ]) +| +(?=[)\]}])", "", text).strip()


def table_row(cells: list[str]) -> str:
    """One line, whatever the cells hold."""
    return "\t".join(re.sub(r"\s*[\n\t]\s*", " ", cell.strip()) for cell in cells) + "\n"


def spelled(text: str) -> str:
    """The text with its marks written out, as in 10^6, CO_2 and [struck out: 40]."""
    if not _ANY.search(text):
        return text
    text, count = _SEAM.sub(lambda seam: seam[seam.lastindex or 0], text), 1
    while count:
        text, count = _INNERMOST.subn(_spell, text)
    return _ANY.sub("", text)


def tidy(text: str) -> str:
    """Spelled out, and with at most one blank line in a row."""
    return re.sub(r"\n{3,}", "\n\n", "\n".join(line.rstrip(" ") for line in spelled(text).split("\n"))).strip("\n")


def _spell(found: re.Match[str]) -> str:
    inner = found[2].strip()
    before, _, after = found[2].partition(inner) if inner else (found[2], "", "")
    following = after or found.string[found.end() : found.end() + 1]
    if found[1] == STRUCK[0]:
        before = before or (" " if found.string[found.start() - 1 : found.start()].isalnum() else "")
        return f"{before}[struck out: {inner}]{after or (' ' if following.isalnum() else '')}"
    inner = inner.translate(_MINUS)
    if not inner or _AS_IT_IS.fullmatch(inner):
        return found[2]
    runs_on = following.isdigit() if inner[-1].isdigit() else following.isalpha() and following.isascii()
    term = inner if _ONE_TERM.fullmatch(inner) and not runs_on else f"({inner})"
    return f"{before}{'^' if found[1] == RAISED[0] else '_'}{term}{after}"

"""Cut a long text into parts."""

import math
from collections.abc import Iterator

from .texts import start_that_fits

# Characters that a part repeats of the one before, so that a sentence on the border is whole in one of them.
_OVERLAP = 300


def split(text: str, characters: int, json_bytes: int | None = None) -> Iterator[tuple[int, str]]:
    """Each part's place in the text, and the part. They are about equal, and end with a paragraph where one is near."""
    start, overlap = 0, min(_OVERLAP, characters // 10)
    while True:
        left = len(text) - start
        count = max(1, math.ceil((left - overlap) / (characters - overlap)))
        part = text[start : start + min(characters, math.ceil(1.2 * left / count) + overlap)]
        part = start_that_fits(part, json_bytes) if json_bytes else part
        if len(part) == left:
            yield start, part
            return
        ends = (part.rfind(gap, len(part) * 4 // 5) + 1 for gap in ("\n\n", "\n", "。", " "))
        part = part[: next(filter(None, ends), len(part))]
        yield start, part
        # The next part starts with a whole word.
        again = len(part) - min(overlap, len(part) // 8)
        start += part.find(" ", again) + 1 or again

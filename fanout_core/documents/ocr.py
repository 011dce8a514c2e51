"""Read the words in a picture, with RapidOCR and the models in its wheel."""

import io
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from itertools import compress
from pathlib import Path
from typing import Any

from fanout_core.documents.cells import Word
from fanout_core.documents.columns import page_text
from fanout_core.documents.scans import Line, Point, merged, words_of
from fanout_core.documents.values import Box, Document, Page
from fanout_core.files import bounded
from fanout_core.model.errors import PermanentError

# Pixels along the longer side of a page.
SIDE = 2000
# Characters. With fewer for each picture, a text only names its pictures, and what it has to say is in them.
CAPTION = 100
# The bounds for a file that needs OCR: bytes, and seconds of processor time for a page.
MEMORY = 1536 * 2**20
SECONDS = 180
_SHORTER_SIDE = 736
_FORMATS = ("PNG", "JPEG", "TIFF")

# In a parser's process, whether its caller found the libraries.
available = False


def is_installed() -> bool:
    return all(find_spec(name) for name in ("rapidocr", "onnxruntime"))


def require(reason: str) -> None:
    if not available:
        raise PermanentError(f"{reason}, so it needs OCR: pip install 'fanout-core[ocr]'")
    bounded.allow(MEMORY, SECONDS)


def read_picture(path: Path) -> Iterator[Document | Page]:
    require("the file is a picture")
    with opened(path) as picture:
        count = page_count(picture)
        yield Document([], count)
        for index in range(count):
            picture.seek(index)
            lines = recognise(shown := as_shown(picture))
            yield Page(index + 1, _text_of(lines), ocr=True, ocr_lines=placed(lines, *shown.size))


def page_count(picture: Any) -> int:
    """A TIFF has a page for each of its frames. The further frames of other files are previews or animation."""
    return int(picture.n_frames) if picture.format == "TIFF" else 1


def placed(lines: list[Line], width: int, height: int) -> list[tuple[str, Box]]:
    """The lines in reading order, each with its place in a picture of this size."""
    words = _words_of(lines)
    boxes = {id(word): box_around(corners, width, height) for word, (_, corners) in zip(words, lines, strict=True)}
    return [(word.text, boxes[id(word)]) for word in merged([], words)]


def box_around(points: Sequence[Point], width: int, height: int) -> Box:
    across, down = [round(x / width, 4) for x, _ in points], [round(y / height, 4) for _, y in points]
    return min(across), min(down), max(across), max(down)


def read_embedded(pictures: list[bytes]) -> list[str]:
    """The text of each picture that is larger than an icon or a logo."""
    texts = []
    for content in (each for each in pictures if len(each) > 2000):
        require("the file has pictures and next to no text")
        with opened(io.BytesIO(content)) as picture:
            texts.append(_text_of(recognise(as_shown(picture))))
    return texts


def recognise(picture: Any) -> list[Line]:
    """The lines in a picture, whichever way up it is, with their corners in its pixels."""
    # The engine fits a picture into a square, in which the letters of a long receipt would be too small.
    if picture.height > max(3 * picture.width, SIDE):
        return _in_strips(picture)
    best = _look(picture, 0)
    if best.on_its_side:
        best = _look(picture, 1)
    if best.upside_down:
        best = max(best, _look(picture, best.turn + 2), key=lambda look: look.merit)
    return best.lines


@dataclass
class _Look:
    """What is seen in a picture that is turned to the left by `turn` quarters."""

    turn: int
    lines: list[Line] = field(default_factory=list)
    merit: float = 0
    on_its_side: bool = False
    upside_down: bool = False


def _look(picture: Any, turn: int) -> _Look:
    """The engine would turn each line by itself, and so now and then read a 6 on an upright page as a 9."""
    import numpy
    from rapidocr.main import RapidOCRError
    from rapidocr.utils.process_img import map_boxes_to_original

    bounded.allow()
    engine, look = _engine(), _Look(turn)
    pixels = numpy.rot90(numpy.asarray(picture.convert("RGB")), turn)[:, :, ::-1]
    height, width = pixels.shape[:2]
    # It enlarges the shorter side, which for a strip of text would make letters too large to be read as one line.
    least = min(_SHORTER_SIDE, max(height, width) // 2)
    pixels = numpy.pad(pixels, ((0, max(0, least - height)), (0, max(0, least - width)), (0, 0)), constant_values=255)
    try:
        crops, found = engine.detect_and_crop(*(prepared := engine.preprocess_img(pixels)))
    except RapidOCRError:  # Nothing looks like text.
        return look
    boxes = map_boxes_to_original(found.boxes, prepared[1], *pixels.shape[:2]).tolist()
    lengths = [crop.shape[1] / crop.shape[0] for crop in crops]
    tall = [math.dist(*box[1:3]) >= 1.5 * math.dist(*box[:2]) for box in boxes]
    look.on_its_side = turn == 0 and 2 * sum(compress(lengths, tall)) > sum(lengths) > 3
    if look.on_its_side:
        return look
    righted, sides = engine.cls_and_rotate(crops)
    look.upside_down = 2 * sum(compress(lengths, (side == "180" for side, _ in sides.cls_res))) > sum(lengths)
    # A long line that runs up or down the page may face either way.
    chosen = [
        one if is_tall and length > 3 else other
        for one, other, is_tall, length in zip(righted, crops, tall, lengths, strict=True)
    ]
    read = engine.recognize_txt(chosen)
    for text, score, box in zip(read.txts, read.scores, boxes, strict=True):
        if text.strip() and score >= engine.text_score:
            back = [((x, y), (height - y, x), (width - x, height - y), (y, width - x))[turn] for x, y in box]
            look.lines.append((text.strip(), back))
            look.merit += len(text) * (score - engine.text_score)
    return look


def _in_strips(picture: Any) -> list[Line]:
    """Strips overlap, and each gives the lines whose middle is in its own share."""
    step, lines = max(2 * picture.width, SIDE * 3 // 4), []
    margin = step // 8
    for top in range(0, picture.height, step):
        start = max(0, top - margin)
        for text, box in recognise(picture.crop((0, start, picture.width, min(picture.height, top + step + margin)))):
            if top <= start + (box[0][1] + box[2][1]) / 2 < top + step:
                lines.append((text, [(x, y + start) for x, y in box]))
    return lines


@cache
def _engine() -> Any:
    from rapidocr import RapidOCR

    threads = {f"EngineConfig.onnxruntime.{kind}_op_num_threads": 1 for kind in ("intra", "inter")}
    return RapidOCR(params={"Global.log_level": "critical", **threads})


@contextmanager
def opened(source: Path | io.BytesIO) -> Iterator[Any]:
    from PIL import Image

    try:
        with Image.open(source, formats=_FORMATS) as picture:
            yield picture
    except Image.DecompressionBombError as error:
        raise PermanentError(f"the picture is too large: {error}") from None
    except (OSError, SyntaxError, EOFError):
        raise PermanentError("the picture is corrupt, or is not a PNG, a JPEG or a TIFF") from None


def _words_of(lines: list[Line]) -> list[Word]:
    return words_of([(text, [(x, -y) for x, y in box]) for text, box in lines])


def _text_of(lines: list[Line]) -> str:
    return page_text(merged([], _words_of(lines)), [])


def as_shown(picture: Any) -> Any:
    """Upright, in 8 bits, with square pixels, and on white where it is transparent."""
    from PIL import Image, ImageOps

    across, down = picture.info.get("dpi") or (1, 1)
    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith(("I", "F")):
        picture = picture.convert("F")
        factor = 255 / (picture.getextrema()[1] or 1)
        picture = picture.point(lambda value: value * factor)
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    picture = picture.convert("L" if picture.mode in ("1", "L", "F") else "RGB")
    if down and 1.5 < across / down < 2.5:  # A fax has half as many rows.
        picture = picture.resize((picture.width, round(picture.height * across / down)))
    picture.thumbnail((2 * SIDE, 20 * SIDE))
    return picture

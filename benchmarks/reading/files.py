"""Documents whose right text is known. Each function writes one, and returns what must be read from it."""

from pathlib import Path
from random import Random

from PIL import Image, ImageDraw, ImageFilter, ImageFont
from reportlab.lib.styles import ParagraphStyle
from reportlab.platypus import BaseDocTemplate, Frame, PageBreak, PageTemplate, Paragraph, SimpleDocTemplate, Table

from benchmarks.harness.errors import BenchmarkError

PAGES = 10
CHINESE_FONT = Path("/usr/share/fonts/truetype/wqy/wqy-microhei.ttc")
_ENGLISH = (
    "the of and in a trial patients were given treatment for twelve weeks with no difference between groups "
    "at baseline although randomisation was stratified by centre follow-up showed that outcomes improved"
)
_CHINESE = (
    "本研究 招募了 成年患者 随机分为 治疗组 对照组 随访期间 没有发现 严重不良反应 "
    "结果显示 差异 具有统计学意义 档案馆 收到 文件 合同 发票 金额 签字 盖章"
)
_FONTS = ("Helvetica", "Times-Roman", "Courier")


def _words(random: Random, count: int) -> list[str]:
    return random.choices(_ENGLISH.split(), k=count)


def paper(path: Path, random: Random) -> list[str]:
    """Ten pages in one column or in two. Returns its words in order."""
    columns, words, story = random.choice((1, 2)), [], []
    style = ParagraphStyle("body", fontName=random.choice(_FONTS[:2]), alignment=random.choice((0, 4)), spaceAfter=8)
    for _ in range(PAGES):
        for _ in range(7):
            for count in (random.randint(1, 3), random.randint(60, 95)):  # A heading and a paragraph.
                words += (some := _words(random, count))
                story.append(Paragraph(" ".join(some), style))
        story.append(PageBreak())
    frames = [Frame(50 + 500 / columns * at, 50, 500 / columns - 10, 750) for at in range(columns)]
    BaseDocTemplate(str(path), pageTemplates=[PageTemplate(frames=frames)]).build(story)
    return words


def table(path: Path, random: Random) -> list[list[str]]:
    """A table between paragraphs, in a style of its own and with empty cells. Returns each row's cells of numbers."""
    width, font, size = random.randint(2, 7), random.choice(_FONTS), random.choice((7, 9, 10))
    rows = [
        [f"{random.random() * 10 ** random.randint(0, 4):,.1f}" * (random.random() > 0.2) for _ in range(width)]
        for _ in range(random.randint(4, 25))
    ]
    plain = ParagraphStyle("cell", fontName=font, fontSize=size, leading=1.2 * size)
    cells = [["Group", *(f"Arm {number}" for number in range(width))]]
    cells += [[Paragraph(" ".join(_words(random, random.randint(1, 5))), plain), *row] for row in rows]
    style = [
        ("FONT", (0, 0), (-1, -1), font, size),
        ("ALIGN", (1, 0), (-1, 0), random.choice(("LEFT", "CENTER", "RIGHT"))),
        ("ALIGN", (1, 1), (-1, -1), random.choice(("LEFT", "CENTER", "RIGHT"))),
        ("VALIGN", (0, 0), (-1, -1), random.choice(("TOP", "MIDDLE", "BOTTOM"))),
        (random.choice(("GRID", "LINEBELOW", "BOX")), (0, 0), (-1, -1), 0.5, "black"),
    ]
    prose = [Paragraph(" ".join(_words(random, 50)), plain) for _ in range(2)]
    widths = [100] + [random.choice((56, 60))] * width
    SimpleDocTemplate(str(path)).build([prose[0], Table(cells, widths, style=style, repeatRows=1), prose[1]])
    return rows


def receipt(path: Path, random: Random) -> list[str]:
    """Returns its amounts."""
    amounts = [f"{random.random() * 10 ** random.randint(1, 3):.2f}" for _ in range(12)]
    image = Image.new("L", (480, 620), 235)
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(random.randint(14, 20))
    for row, amount in enumerate(amounts):
        draw.text((30, 40 + 44 * row), " ".join(_words(random, 2)).upper(), 70, font)
        draw.text((450, 40 + 44 * row), amount, 70, font, anchor="ra")
    _scan(image, path, random)
    return amounts


def chinese_page(path: Path, random: Random) -> list[str]:
    """Returns its characters."""
    if not CHINESE_FONT.exists():
        raise BenchmarkError(f"the Chinese pages need {CHINESE_FONT}: install fonts-wqy-microhei")
    lines = ["".join(random.choices(_CHINESE.split(), k=12))[:28] for _ in range(16)]
    image = Image.new("L", (760, 700), 240)
    for row, line in enumerate(lines):
        ImageDraw.Draw(image).text((50, 40 + 38 * row), line, 50, ImageFont.truetype(CHINESE_FONT, 22))
    _scan(image, path, random)
    return list("".join(lines))


def _scan(image: Image.Image, path: Path, random: Random) -> None:
    """Askew, blurred, grainy and much compressed."""
    image = image.rotate(random.uniform(-2, 2), Image.Resampling.BICUBIC, fillcolor=235)
    grain = Image.frombytes("L", image.size, random.randbytes(image.width * image.height))
    Image.blend(image.filter(ImageFilter.GaussianBlur(1)), grain, 0.15).save(path, quality=35)

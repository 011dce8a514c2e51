"""Word files and HTML pages read as they are shown."""

import pytest

from fanout_core import PermanentError
from tests.documents.word_files import make_docx, paragraph, run

RAISED = '<w:vertAlign w:val="superscript"/>'
SYMBOL = '<w:rFonts w:ascii="Symbol"/>'
BOX = f"<w:txbxContent>{paragraph('Boxed')}</w:txbxContent>"


def math(name, *parts, **named):
    inside = "".join(parts) + "".join(f"<m:{kind}>{xml}</m:{kind}>" for kind, xml in named.items())
    return f"<m:{name}>{inside}</m:{name}>"


def term(text):
    return f"<m:r><m:t>{text}</m:t></m:r>"


def field(kind, xml):
    return f'<w:r><w:fldChar w:fldCharType="begin"><w:ffData><w:{kind}>{xml}</w:{kind}></w:ffData></w:fldChar></w:r>'


def symbol(font, code):
    return f'<w:r><w:sym w:font="{font}" w:char="{code}"/></w:r>'


def table(*rows):
    cells = ("".join(f"<w:tc>{paragraph(cell)}</w:tc>" for cell in row) for row in rows)
    return f"<w:tbl>{''.join(f'<w:tr>{row}</w:tr>' for row in cells)}</w:tbl>"


@pytest.mark.parametrize(
    ("xml", "text"),
    [
        (
            f"{run('Grö')}<w:hyperlink>{run('ße')}</w:hyperlink><w:r><w:tab/><w:t>1</w:t><w:br/></w:r>{run('2')}",
            "Größe\t1\n2",
        ),
        (f"<w:del><w:r><w:delText>80</w:delText></w:r></w:del><w:ins>{run('120')}</w:ins>", "120"),
        (
            f"<w:sdt><w:sdtContent>{run('Chosen')}</w:sdtContent></w:sdt><w:r><w:instrText>REF</w:instrText></w:r>",
            "Chosen",
        ),
        (
            f"{run('A')}<mc:AlternateContent><mc:Choice>{BOX}</mc:Choice><mc:Fallback>{BOX}</mc:Fallback></mc:AlternateContent>",
            "A\nBoxed",
        ),
        (run("10") + run("3", RAISED) + run(" on the 1") + run("st", RAISED), "10^3 on the 1st"),
        (
            run("5 ")
            + run("m", SYMBOL)
            + run("g ")
            + run("\uf0a3", SYMBOL)
            + '<w:r><w:sym w:font="Symbol" w:char="F061"/></w:r>',
            "5 μg ≤α",
        ),
        ("<m:oMath><m:f><m:num><m:t>1</m:t></m:num><m:den><m:t>2</m:t></m:den></m:f></m:oMath>", "1/2"),
        (math("oMath", math("f", num=term("a+b"), den=term("c+d"))), "(a+b)/(c+d)"),
        (math("oMath", term("2"), math("f", num=term("1"), den=term("2"))), "2 1/2"),
        (math("oMath", math("d", e=term("2+3")), term("4")), "(2+3)4"),
        (math("oMath", math("sSup", e=term("10"), sup=term("n+1")), term("-1")), "10^(n+1)-1"),
        (math("oMath", math("sSubSup", e=term("x"), sub=term("i"), sup=term("2"))), "x_i^2"),
        (math("oMath", math("rad", deg="", e=term("a+1")), math("rad", deg=term("3"), e=term("8"))), "√(a+1) 8^(1/3)"),
        (
            math(
                "oMath",
                math("nary", '<m:naryPr><m:chr m:val="∑"/></m:naryPr>', sub=term("i=1"), sup=term("n"), e=term("i")),
            ),
            "∑_(i=1)^n i",
        ),
        (
            run("10") + run("–", RAISED) + run("3", RAISED) + run(" 10") + run("6", '<w:position w:val="8"/>'),
            "10^-3 10^6",
        ),
        (run("101") + run("2", '<w:vertAlign w:val="subscript"/>'), "101_2"),
        (run("Fee ") + run("40", "<w:strike/>") + run("25", '<w:strike w:val="0"/>'), "Fee [struck out: 40] 25"),
        (run("Shown") + run(" hidden", "<w:vanish/>") + run(" too", '<w:vanish w:val="false"/>'), "Shown too"),
        ("".join(symbol("Symbol", code) for code in ("F0B8", "F0D6", "F0AD", "00AF")), "÷√↑↓"),
        (symbol("Wingdings", "F0FC") + symbol("Wingdings", "F0FB") + symbol("Wingdings 2", "F052"), "✓✗☑"),
        (run("þ", '<w:rFonts w:ascii="Wingdings"/>') + symbol("Marlett", "F061"), "☑\ufffd"),
        (field("checkBox", '<w:default w:val="0"/><w:checked/>') + field("checkBox", '<w:default w:val="0"/>'), "☒☐"),
        (field("ddList", '<w:result w:val="1"/><w:listEntry w:val="Drug"/><w:listEntry w:val="Placebo"/>'), "Placebo"),
    ],
)
def test_a_word_paragraph_reads_as_it_is_shown(text_of, xml, text):
    assert text_of(".docx", make_docx(f"<w:p>{xml}</w:p>")) == text


def test_a_word_file_gives_its_tables_notes_and_margins(text_of):
    body = f'<w:p>{run("Arms")}<w:r><w:footnoteReference w:id="2"/></w:r></w:p>' + table(
        ["", "n", "x"], ["A", "", "12"]
    )
    notes = f'<w:footnote w:id="0" w:type="separator"/><w:footnote w:id="2">{paragraph(" Two.")}</w:footnote>'
    content = make_docx(body, footnotes=notes, header=paragraph("Draft"), comments=paragraph("Check this"))
    assert text_of(".docx", content).split("\n\n") == [
        "Arms[footnote 2]\n\tn\tx\nA\t\t12",
        "[footnote 2] Two.",
        "Check this",
        "Draft",
    ]


def test_a_style_hides_and_raises_as_a_run_does(text_of):
    styles = (
        f'<w:style w:styleId="Up"><w:rPr>{RAISED}</w:rPr></w:style>'
        '<w:style w:styleId="Power"><w:basedOn w:val="Up"/></w:style>'
        '<w:style w:styleId="Remark"><w:basedOn w:val="Remark"/><w:rPr><w:vanish/></w:rPr></w:style>'
    )
    power, remark = run("6", '<w:rStyle w:val="Power"/>'), '<w:pPr><w:pStyle w:val="Remark"/></w:pPr>'
    body = f"<w:p>{run('10')}{power}</w:p><w:p>{remark}{run('Hidden')}</w:p>"
    assert text_of(".docx", make_docx(body, styles=styles)) == "10^6"


def test_a_word_tables_merged_cells_keep_the_others_in_their_columns(text_of):
    def cell(*lines, span=1):
        return f'<w:tc><w:tcPr><w:gridSpan w:val="{span}"/></w:tcPr>{"".join(map(paragraph, lines))}</w:tc>'

    rows = [
        cell("Arm") + cell("Dose", "(mg)") + cell("n"),
        '<w:trPr><w:gridBefore w:val="1"/></w:trPr>' + cell("20") + f"<w:sdt>{cell('180')}</w:sdt>",
        "<w:trPr><w:del/></w:trPr>" + cell("Gone") + cell("1") + cell("2"),
        cell("Total", span=2) + cell("380"),
    ]
    body = f"<w:tbl>{''.join(f'<w:tr>{row}</w:tr>' for row in rows)}</w:tbl>"
    assert text_of(".docx", make_docx(body)) == "Arm\tDose (mg)\tn\n\t20\t180\nTotal\t\t380"


def test_a_bad_word_file_fails_with_its_reason(text_of):
    for content, reason in [
        (make_docx(paragraph("Cut"))[:-30], "corrupt"),
        (make_docx("<w:p>"), "corrupt"),
        (b"\xd0\xcf\x11\xe0" + bytes(600), "password-protected"),
        (make_docx("", aFChunk=""), "save it again"),
    ]:
        with pytest.raises(PermanentError, match=reason):
            text_of(".docx", content)


@pytest.mark.parametrize(
    ("html", "text"),
    [
        (
            "<title>T</title><style>p{}</style><script>'<p>'</script><h1>A\n  <b>b</b>c</h1>d<br>&lt;e&gt;<!-- f -->",
            "T\nA bc\nd\n<e>",
        ),
        ("<table><tr><th><th>n<tr><td><p>A</p><td> </td><td>10<sup>3</sup></table>", "\tn\nA\t\t10^3"),
        ("<pre>a\n  b</pre><img alt='A chart'>", "a\n  b\nA chart"),
        ("<html><body>in</body></html><p>after", "in\nafter"),
        ("<div>" * 3000 + "deep", "deep"),
        ('<?xml version="1.0"?><html><head><title/><script src="a.js"/></head><body><p>Kept</p></body></html>', "Kept"),
        ("<script>render()</script>", ""),
        ("<b>" * 300 + "a<i>b</i>c" + "</b>" * 300 + "d", "abcd"),
        ("10<sup>&ndash;3</sup> 10<span style='vertical-align:super'>6</span> CO<sub>2</sub>", "10^-3 10^6 CO_2"),
        (
            "<style>p .c3{vertical-align:super} sup{vertical-align:baseline}</style><p>10<b class=c3>6</b> 2<sup>8",
            "10^6 2^8",
        ),
        ("10<span style='position:relative;top:-4pt;font-size:7pt'>6</span>", "10^6"),
        ("<math><msup><mrow><mi>a</mi><mo>+</mo><mn>1</mn></mrow><mn>2</mn></msup><annotation>TeX", "(a+1)^2"),
        ("<math><mn>2</mn><mfrac><mn>1</mn><mrow><mn>2</mn><mi>n</mi></mrow></mfrac></math>", "2 1/(2n)"),
        (
            "<del>40</del><ins>25</ins> <b style='text-decoration:line-through'>9</b>",
            "[struck out: 40] 25 [struck out: 9]",
        ),
        ("a<p hidden>b</p><p style='display:none'>c</p><i style='visibility:hidden'>d</i>", "a"),
        (
            "<style>.t{display:none} .t.on{display:block} @media print{p{display:none}}</style>"
            "<p class=t>a<p class='t on'>b",
            "b",
        ),
        ("<style>body{display:none}</style><p>Shown by a script", "Shown by a script"),
        ("5 <span style='font-family:Symbol'>m</span>g <font face=Wingdings>ü</font>", "5 μg ✓"),
        (
            "<input type=checkbox checked>Yes <input type=radio>No <input value=4750><input type=hidden value=x>",
            "☒ Yes ☐ No 4750",
        ),
        ("Arm <select><option>Drug<option selected>Placebo</select><input type=password value=hunter2>", "Arm Placebo"),
        (
            "<table><caption>Arms</caption><tr><td rowspan=2>Drug<td>10<td rowspan=2>a<br>b<tr><td>20"
            "<tr><td colspan=2>Total<td>380</table>",
            "Arms\nDrug\t10\ta b\n\t20\t\nTotal\t\t380",
        ),
        ("<table><tr><td>Menu<td><table><tr><td>a<td>1<tr><td>b<td>2</table></table>", "Menu\na\t1\nb\t2"),
    ],
    ids=lambda value: value[:20],
)
def test_a_page_reads_as_it_is_shown(text_of, html, text):
    assert text_of(".html", html) == text


def test_a_page_is_read_in_the_encoding_that_it_names(text_of):
    assert text_of(".html", '<meta charset="iso-8859-1"><p>12 €'.encode("cp1252"), "gbk") == "12 €"
    assert text_of(".html", "<p>文".encode("utf-16")) == text_of(".html", "<p>文".encode("gbk"), "gbk") == "文"
    with pytest.raises(PermanentError, match="not valid utf-8 near byte 28"):
        text_of(".html", '<meta charset="utf-8"><p>12 €'.encode("cp1252"))

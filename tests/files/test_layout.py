import re

import pytest

from fanout_core.model.errors import InvalidInput
from tests.files.test_reading_text import data

HEADER, BODY = "id,title,n\n", "p1,Bees,120\np2,Moths,7\n"
ROWS = [{"id": "p1", "title": "Bees", "n": "120"}, {"id": "p2", "title": "Moths", "n": "7"}]


@pytest.mark.parametrize(
    "content",
    [
        "Screening\n" + HEADER + BODY,
        "Exported by,Ann\nDate,2024-05-01\n\n" + HEADER + BODY,
        "Screening,,\n,,\n" + HEADER + BODY + ",,\n* estimated,,\n",
        HEADER + BODY + "\n(2 rows affected)\n",
    ],
)
def test_what_is_plainly_no_item_is_left_out(content):
    assert data("a.csv", content) == ROWS


@pytest.mark.parametrize(
    ("content", "doubt"),
    [
        (HEADER + ",,people\n" + BODY, "line 2: .*units"),
        (HEADER + ",,-\n" + BODY, "line 2: .*units"),
        (HEADER + "Code,Name of the paper,Sample size\n" + BODY, "line 2: .*more column names"),
        ("Screening,by Ann,in May\n\n" + HEADER + BODY, "line 3: the column names may be here"),
        (HEADER + BODY + "Total,,127\n", "line 4: .*totals"),
        (HEADER + BODY + "Total,,127\n\nSource: us,,\n", "line 4: .*totals"),
        (HEADER + BODY + "Note: two were lost,,\n", "line 4: .*a note"),
        (HEADER + BODY + ",,\nTwo were lost,,\n", "line 5: .*a note"),
    ],
)
def test_a_doubt_names_the_option_that_settles_it_either_way(content, doubt):
    with pytest.raises(InvalidInput, match=doubt) as caught:
        data("a.csv", content)
    without, with_it = re.findall(r"--rows (\S+)", str(caught.value))
    assert data("a.csv", content, rows=without) == ROWS
    assert len(data("a.csv", content, rows=with_it)) == len(re.findall(r"[\w-].*\n", content)) - 1


def test_settling_one_doubt_leaves_the_next():
    with pytest.raises(InvalidInput, match="totals; give --rows 1,3-4 "):
        data("a.csv", HEADER + ",,people\n" + BODY + "Total,,127\n", rows="1,3-")


@pytest.mark.parametrize(
    "rows",
    [
        "p0,Ants,n/a\n" + BODY,
        "p0,Ants,about 12\n" + BODY,
        "p0,Ants,\n" + BODY,
        "\n" + BODY,
        BODY + "\np3,Wasps,1\np4,Ants,2\n",
        BODY + "p3,,\n",
        BODY + "\np3,,\n",
        "Total,,5\n" + BODY,
        BODY + "p3,,\n" * 70,
    ],
)
def test_items_that_only_resemble_those_stay(rows):
    assert [row["id"] for row in data("a.csv", HEADER + rows)] == re.findall(r"^\w+", rows, re.MULTILINE)


@pytest.mark.parametrize(
    "content", ["name\nSmith, J\nLi, W\n", "name,\nAnn,late\nBo,early\n", "a,b\nc,d\n\ne,f,g\nh,i\nj,k\n"]
)
def test_an_item_is_never_taken_for_the_header(content):
    with pytest.raises(InvalidInput, match="--rows"):
        data("a.csv", content)


@pytest.mark.parametrize(
    ("title", "header"),
    [
        ("Screening,by Ann,in May\n", "ID,Paper title,first_author"),
        ("Bees, moths, and ants\n", "编号,标题,作者"),
        ("Title,Screening,in May,final\n", "pmid,title,by"),
        ("Screening,by Ann,in May\n\n", "id,title,by\n"),
        ("Screening,by Ann,in May,final\n\n", "hive,insect,keeper"),
        ("Screening,by Ann,in May\nOslo,second round,draft\n\n", "hive,insect,keeper"),
        ("Screening,,\n\nby Ann,in May,final\n\n", "hive,insect,keeper"),
    ],
)
def test_a_wide_title_is_not_the_header_of_a_table_of_text(title, header):
    content, line = f"{title}{header}\np1,Bees,Ann\np2,Moths,Bo\n", title.count("\n") + 1
    with pytest.raises(InvalidInput, match=f"--rows {line}- if they are here"):
        data("a.csv", content)
    assert [list(row) for row in data("a.csv", content, rows=f"{line}-")] == [header.strip().split(",")] * 2


@pytest.mark.parametrize(
    "content",
    [
        "hive,insect,keeper\np1,Bees,Ann\np2,Moths,Bo\n",
        "kind,wording\nquestion,Why bees\ntitle,Bees\n",
        "name,description\ntitle,Title of the file\nurl,Link\n",
        "film,star\nThe Name of the Rose,First Author\nThe Key,Holden\n",
        "word\nbee\ntitle\n",
    ],
)
def test_a_table_of_text_keeps_its_header(content):
    assert [",".join(row.values()) for row in data("a.csv", content)] == content.splitlines()[1:]


def test_a_title_above_one_column():
    content = "Screening list\n\ntitle\nBees\n"
    with pytest.raises(InvalidInput, match="--rows 3- if they are here"):
        data("a.csv", content)
    assert data("a.csv", content, rows="3-") == [{"title": "Bees"}]


def test_the_unnamed_index_of_a_data_frame():
    assert data("a.csv", ",title\n0,Bees\n") == [{"column 1": "0", "title": "Bees"}]


def test_lines_that_are_left_out_need_not_be_valid():
    assert data("a.csv", '"Busy" bees; a list\n' + HEADER + BODY + '"never closed', rows="2-4") == ROWS


@pytest.mark.parametrize("rows", ["x", "0-", "5-2", "3-,1", "1-3,3-4", "1,", "3", "99-"])
def test_bad_rows(rows):
    with pytest.raises(InvalidInput, match="--rows"):
        data("a.csv", HEADER + BODY, rows=rows)


def test_quotes_between_tabs():
    assert data("a.tsv", 'a\tb\n"Busy" bees\t1\n"x\ny"\t2\n') == [
        {"a": '"Busy" bees', "b": "1"},
        {"a": "x\ny", "b": "2"},
    ]
    export = '\ufeffPT\tAU\tTI\tPY\r\nJ\tLi, W\t"Open\t2021\t\r\nJ\tWu, X\t"Whole"\t\t\r\n'
    assert [row["TI"] for row in data("savedrecs.txt", export)] == ['"Open', '"Whole"']


NO_LISTS = {
    "json": '{"a": 1}\n{"a": 2}\n',
    "indented json": '[\n  "a"\n]\n',
    "xml": '<?xml version="1.0"?>\n<records>\n</records>\n',
    "pdf": "%PDF-1.4\n1 0 obj\n",
    "markdown": "| a | b |\n|---|---|\n| x | y |\n",
    "csv": "id,n\na,1\nb,2\n",
    "csv of words": "id,title,by\na,Bees,Ann\n",
    "titled tabs": "Report\nid\ttitle\na\tBees\nb\n" + "c\tMoths\n",
    "fasta": ">one\nACGTACGTACGTACGT\n",
    "ovid": "<1>\nTitle\n  Bees\n",
    "pubmed summary": "1: Li W. Bees in winter. Apis. 2021;3:1-9.\nPMID: 123.\n",
    "labels": "Title: Bees\nYear: 2021\n\nTitle: Moths\nYear: 2022\n",
    "paragraphs": "We watched the bees of eleven hives for the whole of one year, and\ncounted them.\n\n" * 2,
}


@pytest.mark.parametrize("kind", NO_LISTS)
def test_something_else_is_not_an_item_for_each_line_unless_asked(kind):
    with pytest.raises(InvalidInput, match="--format lines"):
        data("a.txt", NO_LISTS[kind])
    assert data("a.txt", NO_LISTS[kind], format="lines") == [x.strip() for x in NO_LISTS[kind].splitlines() if x]


@pytest.mark.parametrize("name", ["a.txt", "a"])
@pytest.mark.parametrize(
    "content",
    [
        "a.pdf\nb.pdf\n\nc.pdf\nd.pdf\n",
        "https://example.org/a?x=1,2\nhttps://example.org/b\n\nhttps://example.org/c\n",
        "Review: bees\nErratum: moths\nReview: ants\nErratum: wasps\n",
        "@ann\n@bo (Bo River)\n",
        "PT A\nPlain\n",
        "1. What is a bee?\n2. Why, and how?\n",
        "PMID: 123\nPMID: 456\n",
        "10.1000/a\n10.1000/b;2-x\n",
    ],
)
def test_a_plain_list_stays_one(name, content):
    assert data(name, content) == [line for line in content.splitlines() if line]

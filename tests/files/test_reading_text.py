import io
import json
import subprocess
import sys
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fanout_core.files import json_input, read_items
from fanout_core.files.text import ROW_LIMIT
from fanout_core.model.encoding import DATA_LIMIT
from fanout_core.model.errors import InvalidInput

CLEAN = 'id,title\n007,Café\n008,"Two, 中文"\n'
ROWS = [{"id": "007", "title": "Café"}, {"id": "008", "title": "Two, 中文"}]


def items(name, content, **options):
    return list(read_items(io.BytesIO(content.encode() if isinstance(content, str) else content), name=name, **options))


def data(name, content, **options):
    return [item.data for item in items(name, content, **options)]


SAME_ROWS = {
    "clean": ("a.csv", CLEAN),
    "capitals": ("A.CSV", CLEAN),
    "bom": ("a.csv", "\ufeff" + CLEAN),
    "crlf": ("a.csv", CLEAN.replace("\n", "\r\n")),
    "cr": ("a.csv", CLEAN.replace("\n", "\r")),
    "no final newline": ("a.csv", CLEAN.rstrip()),
    "semicolons": ("a.csv", "id;title\n007;Café\n008;Two, 中文\n"),
    "tabs": ("a.csv", "id\ttitle\n007\tCafé\n008\tTwo, 中文\n"),
    "sep line": ("a.csv", "sep=:\nid:title\n007:Café\n008:Two, 中文\n"),
    "spaces": ("a.csv", 'id , title \n007, Café \n008, "Two, 中文"\n'),
    "empty rows": ("a.csv", '\n,\nid,title\n007,Café\n  \n008,"Two, 中文"\n,\n\n'),
    "empty columns": ("a.csv", ',id,title,\n,007,Café,\n,008,"Two, 中文"\n'),
    "tsv": ("a.tsv", "id\ttitle\n007\tCafé\n008\tTwo, 中文\n"),
    "commas in a tsv": ("a.tsv", CLEAN),
    "a title": ("a.csv", "Report\n\nid;title\n007;Café\n008;Two, 中文\n"),
    "a title with a comma": ("a.csv", "Report, May\n\nid;title\n007;Café\n008;Two, 中文\n"),
    "a padded title": ("a.csv", "Report,\nMay 2024,\n" + CLEAN),
    "comments": ("a.csv", "# made by hand\n" + CLEAN),
    "notes below": ("a.csv", CLEAN + "\nSource: the register\nChecked twice\n"),
    "joined files": ("a.csv", CLEAN.replace("008", "\ufeffid,title\n008")),
    "double spacing": ("a.csv", CLEAN.replace("\n", "\r\r\n")),
    "a table without an ending": ("a", CLEAN),
    "unicode text": ("a.txt", "id\ttitle\r\n007\tCafé\r\n008\tTwo, 中文\r\n".encode("utf-16")),
    "json": ("a.json", "\ufeff" + json.dumps(ROWS, indent=2)),
    "jsonl": ("a.jsonl", "\ufeff" + json.dumps(ROWS[0]) + "\r\n \r\n\ufeff" + json.dumps(ROWS[1])),
    "json without an ending": ("a", json.dumps(ROWS, indent=2)),
    "jsonl without an ending": ("a.dat", "\n".join(map(json.dumps, ROWS))),
}


@pytest.mark.parametrize("case", SAME_ROWS)
def test_a_file_as_people_save_it_gives_the_same_rows(case):
    assert data(*SAME_ROWS[case]) == ROWS


@pytest.mark.parametrize("encoding", ["utf-16", "gb18030", "utf-8-sig"])
def test_another_encoding(encoding):
    assert data("a.csv", CLEAN.encode(encoding), encoding=encoding) == ROWS


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "Café für 5 €"),
        ("cp1252", "It’s “so” – São João"),
        ("cp1252", "£5 for 5 µg at 37°C"),
        ("gbk", "冬天的蜜蜂和夜里的飞蛾"),
        ("big5", "冬天的蜜蜂和夜裡的飛蛾"),
        ("cp932", "冬のミツバチと夜の蛾について"),
        ("cp949", "겨울의 꿀벌과 밤의 나방"),
        ("cp1251", "Пчёлы зимой и мотыльки ночью"),
        ("utf-16", "Bees"),
        ("utf-16-le", "Bees"),
    ],
)
@pytest.mark.parametrize("before", [0, 3000])
def test_an_encoding_is_found_however_late_it_shows(encoding, text, before):
    content = "id,title\r\n" + f"1,{'plain ' * 20}\r\n" * before + f"2,{text}\r\n"
    assert data("a.csv", content.encode(encoding))[before:] == [{"id": "2", "title": text}]


@pytest.mark.parametrize(
    ("encoding", "names"), [("cp1250", "Łódź Wałęsa Kraków Gdańsk Świątek Dąbrowski"), ("cp1251", "Иван Москва")]
)
def test_english_around_them_does_not_garble_names(encoding, names):
    rows = "".join(f"{name},Effects of a long winter on the health of bees in the north\n" for name in names.split())
    assert [row["name"] for row in data("a.csv", f"name,title\n{rows}".encode(encoding))] == names.split()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.json", "a.jsonl"])
def test_a_cell_as_large_as_an_item(name):
    text = "é" * (DATA_LIMIT // 6 - 10) if "json" in name else "x" * (DATA_LIMIT - 20)
    row = json.dumps({"a": text})
    content = {"a.json": f"[{row},{row}]", "a.jsonl": f"{row}\n{row}"}.get(name, f'a\n{text}\n"{text}"')
    assert data(name, content) == [{"a": text}] * 2


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", " a.pdf \r\n\n007\n{b}, c\u2028d", ["a.pdf", "007", "{b}, c\u2028d"]),
        ("a.txt", "tea\ncafé".encode("cp1252"), ["tea", "café"]),
        ("a.txt", "Smith, J\nLi, W\n", ["Smith, J", "Li, W"]),
        ("a", '"a,b"\n"c,d"\n', ["a,b", "c,d"]),
        ("a.csv", "path\na b.pdf\nc;d.pdf\n", [{"path": "a b.pdf"}, {"path": "c;d.pdf"}]),
        (
            "a.csv",
            "name;price, net\na;1\nb;2,5\n",
            [{"name": "a", "price, net": "1"}, {"name": "b", "price, net": "2,5"}],
        ),
        ("a.csv", "a,b\nTotal,France\n", [{"a": "Total", "b": "France"}]),
        ("a.csv", "a,b\nNaN,\n", [{"a": "NaN", "b": ""}]),
        ("a.tsv", "a\tb\tc\n\t\tx\n", [{"a": "", "b": "", "c": "x"}]),
        ("a.json", f'[{10**30 + 1}, 0.1, "\\ud800\\u0000", null]', [10**30 + 1, 0.1, "\ud800\0", None]),
        ("a.tsv", "name\nSmith, J\nLi, W\n", [{"name": "Smith, J"}, {"name": "Li, W"}]),
        ("a.tsv", "a,b,c\td\n1,2,3\t4\n", [{"a,b,c": "1,2,3", "d": "4"}]),
        ("a.jsonl", "[1]\n[2]\n", [[1], [2]]),
        ("a.csv", "id,title\n", []),
        ("a.json", " [ ] ", []),
        ("a.jsonl", "", []),
        ("a", "\n", []),
    ],
)
def test_values_are_kept(name, content, expected):
    assert data(name, content) == expected


def test_origin_is_the_line_on_which_an_item_starts():
    found = items("a.csv", '\nid,text\n1,"  x\r\n\r\ny"\n\n2,z\n')
    assert [(item.origin, item.data["text"]) for item in found] == [
        ("a.csv, line 3", "  x\n\ny"),
        ("a.csv, line 7", "z"),
    ]
    assert [item.origin for item in items("a.json", "\n[\n{\n},\n\n2]")] == ["a.json, line 3", "a.json, line 6"]


def test_keys():
    assert [item.key for item in items("a.csv", CLEAN)] == [None, None]
    assert [item.key for item in items("a.csv", CLEAN, key_column="ID")] == ["007", "008"]
    assert [item.key for item in items("a.jsonl", '{"id": 0, "ID": 1}', key_column="id")] == ["0"]


REFUSED = [
    ("a.csv", "a,b\n1,2\n3\n", {}, "line 3: the row has 1 of the 2 cells"),
    ("a.csv", "a,b\n1,2,3\n", {}, "line 2: '3' is in column 3, which has no name"),
    ("a.csv", "a,b,c\n,$,(kg)\nx,1,2\n", {}, "line 2: .*units"),
    ("a.json", "// mine\n[]", {}, "line 1: .*starts with a comment"),
    ("a.jsonl", "1\n// mine", {}, "line 2: JSON cannot hold comments"),
    ("a.csv", "a,a\n1,2\n", {}, "line 1: 2 columns are named 'a'"),
    ("a.csv", "a,b\nx,1\nTotal,1\n", {}, "line 3: .*totals"),
    ("a.csv", 'a,b\n1,"x\n2,y\n', {}, "line 2: a quote is never closed"),
    ("a.csv", 'a,b\n1,"x" y\n', {}, "line 2: text follows a closing quote"),
    ("a.csv", "```csv\na\n```", {}, "line 1: .*Markdown"),
    ("a.csv", "", {}, "line 1: the file is empty"),
    ("a.csv", "é\né\n".encode() + b"x\n" * 9000 + b"caf\xe9\n", {}, "line 9003: .*--encoding"),
    ("a.csv", CLEAN.encode("utf-16"), {"encoding": "utf-8"}, "line 1: .*--encoding"),
    ("a.csv", "id,name\n1,张伟\n".encode("gbk"), {}, "could say .* give --encoding: .*gb18030"),
    ("a.txt", bytes(range(256)) * 9, {}, "this is not text"),
    ("a.csv", CLEAN, {"encoding": "utf-16"}, "line 1: this is not utf-16"),
    ("a.csv", CLEAN, {"encoding": "hex"}, "unknown encoding"),
    ("a.csv", CLEAN, {"format": "yaml"}, "unknown format"),
    ("a.csv", CLEAN, {"key_column": "doi"}, "line 2: no key column 'doi'; the row has 'id', 'title'"),
    ("a.csv", "a,b\n,2\n", {"key_column": "a"}, "line 2: the key column 'a' is empty"),
    ("a.csv", "a\n" + "x" * DATA_LIMIT, {}, "line 2: .*over the limit of 4,194,304"),
    ("a.csv", "a\n" + "x" * (ROW_LIMIT + 1), {}, "line 2: the row is too large"),
    ("a.txt", "a\n" + "x" * (ROW_LIMIT + 1), {}, "line 2: .*4 MiB"),
    ("a.txt", "a\tb\nc\td\n", {}, "line 1: this may be a table"),
    ("a.txt", "a", {"key_column": "a"}, "line 1: .*not a row or an object"),
    ("a.dat", "a,b\nc,d\n", {}, "line 1: this may be a table"),
    ("a.xls", "x", {}, "cannot be read from a .xls"),
    ("a.jsonl", '1\n{"a": NaN}', {}, "line 2: NaN"),
    ("a.jsonl", "1\n1e999", {}, "line 2: .*out of range"),
    ("a.jsonl", "1\n" + "9" * 5000, {}, "line 2: .*4300 digits"),
    ("a.jsonl", '{"a": 1, "a": 2}', {}, "line 1: the field 'a' occurs twice"),
    ("a.jsonl", '{"a": 1.5}', {"key_column": "a"}, "line 1: .*text or a whole number"),
    ("a.jsonl", "[1, 2]\n", {}, "line 1: .*--format json"),
    ("a.jsonl", "1\n" + "[" * 101 + "]" * 101, {}, "line 2: .*100 levels"),
    ("a.json", "[\n" + "[" * 100_000, {}, "line 2: .*100 levels"),
    ("a.json", '[1,\n"' + "x" * (2 * ROW_LIMIT) + '"]', {}, "line 2: .*4 MiB"),
    ("a.json", "[1,\n[" + ("1," + " " * 1000) * (ROW_LIMIT // 500) + "1]]", {}, "line 2: .*4 MiB"),
    ("a.json", '[1,\n{"a":\nx}]', {}, "line 3: not valid JSON"),
    ("a.json", "[1,\n2,]", {}, "line 2: .*comma follows the last"),
    ("a.json", "[1,\n2", {}, "line 2: .*ends before"),
    ("a.json", "[1]\n[2]", {}, "line 2: more text follows"),
    ("a.json", '{"items": []}', {}, "line 1: expected a JSON array"),
    ("a.json", "", {}, "line 1: .*is empty"),
]


@pytest.mark.parametrize(("name", "content", "options", "message"), REFUSED, ids=[case[3] for case in REFUSED])
def test_a_fault_is_named_in_one_line(name, content, options, message):
    with pytest.raises(InvalidInput, match=f"^{name}.*{message}") as caught:
        items(name, content, **options)
    assert "\n" not in str(caught.value)
    assert len(str(caught.value)) < 250


def test_paths(tmp_path):
    (tmp_path / "a.csv").write_bytes(CLEAN.encode())
    assert [item.data for item in read_items(tmp_path / "a.csv")] == ROWS
    with pytest.raises(InvalidInput, match=r"cannot read .*b\.csv: No such file"):
        list(read_items(tmp_path / "b.csv"))


def test_an_upload_is_left_open():
    upload = io.BytesIO(b"a\n")
    assert len(list(read_items(upload, name="a.txt"))) == 1
    assert not upload.closed


def test_standard_input():
    program = "from fanout_core.files import read_items; print([(i.origin, i.data) for i in read_items('-')])"
    done = subprocess.run([sys.executable, "-c", program], input="007\n", text=True, capture_output=True, check=True)
    assert done.stdout == "[('standard input, line 1', '007')]\n"


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=3,
)


@pytest.mark.slow
@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(VALUES, min_size=1, max_size=8), st.sampled_from([None, 1]), st.integers(1, 50))
def test_an_array_reads_the_same_wherever_the_window_falls(values, indent, size):
    text = json.dumps(values * 30, indent=indent)
    pieces = ((1, text[start : start + size]) for start in range(0, len(text), size))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_input, "AHEAD", 60)
        assert [value for _, value in json_input.read_json_array(pieces)] == values * 30


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.csv", "a.json", "a.jsonl", "a.txt"])
def test_a_large_file_is_not_held_in_memory(name):
    rows = ['"' + "x" * 10_000 + '"'] * 3000
    content = {"a.json": "[" + ",".join(rows) + "]", "a.csv": "a\n" + "\n".join(rows)}.get(name, "\n".join(rows))
    upload = io.BytesIO(content.encode())
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_items(upload, name=name)) == 3000
        assert tracemalloc.get_traced_memory()[1] < len(content) / 2
    finally:
        tracemalloc.stop()

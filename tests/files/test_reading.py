import csv
import datetime
import io
import json
import sys
import zipfile
from pathlib import Path

import openpyxl
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from semkernel.files import records, xlsx
from semkernel.files.formats import open_table
from semkernel.files.table import ReadOptions
from semkernel.files.texts import Texts

ROWS = [["007", 'Café, "très" bon; 5€'], ["008", "two\nlines"], ["009", ""], ["010", "NA"]]


def as_csv(delimiter=",", header=("id", "text"), rows=ROWS, **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, **options).writerows([header, *rows])
    return text.getvalue()


@pytest.fixture
def default_recursion_limit():
    """With torch 2.16, an earlier test's `torch.compile` raises it for good."""
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(1000)
    yield
    sys.setrecursionlimit(before)


def read(folder, name, content, **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with open_table(folder / name, ReadOptions(**options)) as table:
        rows = list(table.rows())
        assert len(rows) == table.n_rows
        return rows, list(Texts(table, ReadOptions(**options)))


def workbook(**sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


def edited(book, edits):
    """A workbook in which each part that is named has one piece of its XML replaced."""
    with (
        zipfile.ZipFile(io.BytesIO(book)) as old,
        zipfile.ZipFile(file := io.BytesIO(), "w") as new,
    ):
        for name in {*old.namelist(), *edits}:
            content = old.read(name).decode() if name in old.namelist() else ""
            before, after = edits.get(name, ("", ""))
            assert before in content
            new.writestr(name, content.replace(before, after, 1))
    return file.getvalue()


SHEET = "xl/worksheets/sheet2.xml"  # the first that `workbook` adds
THREE = workbook(a=[["text"], ["a"], ["b"]])
OBJECTS = [{"id": number, "Text": text} for number, text in ROWS]
AS_SAVED = {
    "clean.csv": as_csv(),
    "bom.csv": as_csv().encode("utf-8-sig"),
    "utf16.csv": as_csv().encode("utf-16"),
    "utf16-no-bom.csv": as_csv().encode("utf-16-be"),
    "unicode-text.txt": as_csv("\t").encode("utf-16"),
    "windows.csv": as_csv(";").encode("cp1252"),
    "hint.csv": "sep=;\r\n" + as_csv(";"),
    "mac.csv": as_csv(lineterminator="\r", quoting=csv.QUOTE_ALL),
    "title.csv": "Feedback, May; all shops\n\n" + as_csv(";"),
    "padded-title.csv": "May,\n,\n" + as_csv(),
    "remarks.csv": "# All shops\n# Exported: 2026-06-01\n" + as_csv(),
    "title-without-extension": "Feedback\n\n" + as_csv(),
    "titled.json": json.dumps({"text": "Export of May", "data": OBJECTS}),
    "spaced.csv": "id, text\n" + as_csv(quoting=csv.QUOTE_ALL).replace('","', '", "')[14:],
    "blank-rows.csv": as_csv().replace("\r\n", "\r\n\r\n,\r\n"),
    "trailing.csv": as_csv().replace("\r\n", ",,\r\n"),
    "CASE.CSV": as_csv(header=["ID", " Text "]),
    "tabs.tsv": as_csv("\t"),
    "no-extension": as_csv(),
    "lines.jsonl": "\ufeff" + "\r\n\r\n".join(map(json.dumps, OBJECTS)),
    "lines.json": "\n".join(map(json.dumps, OBJECTS)),
    "array.json": json.dumps(OBJECTS, indent=2, ensure_ascii=False).encode("utf-16"),
    "wrapped.json": json.dumps({"count": 4, "message": "ok", "data": OBJECTS}),
    "lists.json": json.dumps([["id", "text"], *ROWS]),
    "book.xlsx": workbook(data=[["Title"], [], ["id", "TEXT"], [], *ROWS], notes=[["About"]]),
}


@pytest.mark.parametrize("name", AS_SAVED)
def test_files_as_people_save_them_read_like_a_clean_one(name, tmp_path):
    rows, texts = read(tmp_path, name, AS_SAVED[name])
    assert [[cell or "" for cell in row.cells] for row in rows] == ROWS
    assert texts == [text for _, text in ROWS]


def test_one_accent_far_into_a_windows_file(tmp_path):
    content = as_csv(rows=[["1", "plain text"]] * 30_000 + [["2", "Café"]]).encode("cp1252")
    assert read(tmp_path, "a.csv", content)[1][-1] == "Café"


WESTERN = st.sampled_from(["Café très bon", "Größe 5€", "“it’s” – ok", "¿qué?", "£5", "É", "plain"])


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
@settings(max_examples=25)
@given(st.lists(WESTERN, min_size=1, max_size=6))
def test_the_documented_encodings_need_no_flag(tmp_path_factory, encoding, texts):
    content = as_csv(rows=list(enumerate(texts))).encode(encoding)
    assert read(tmp_path_factory.mktemp("encoded"), "a.csv", content)[1] == texts


@pytest.mark.parametrize("first", ["BMW makes cars", "ID3 tags", "\x1b[31mred\x1b[0m\x07"])
def test_a_text_may_begin_like_a_binary_file(first, tmp_path):
    assert read(tmp_path, "a.txt", f"{first}\nété\n")[1] == [first, "été"]


def test_another_encoding_is_read_when_it_is_named(tmp_path):
    content = "text\nПривет\n".encode("cp1251")
    assert read(tmp_path, "a.csv", content, encoding="cp1251")[1] == ["Привет"]
    with pytest.raises(ValueError, match="--encoding klingon is not known"):
        read(tmp_path, "a.csv", content, encoding="klingon")


def test_a_nul_long_before_the_first_accent(tmp_path):
    texts = ["padded\0", *["plain text"] * 1000, "été"]
    assert read(tmp_path, "a.txt", "\n".join(texts))[1] == texts


@pytest.mark.parametrize(
    ("encoding", "texts"),
    [
        ("cp1251", ["Отличный товар", "Очень плохое качество"]),
        ("cp1250", ["Świetna jakość", "Bardzo zły produkt i długa dostawa"]),
        ("cp1253", ["Πολύ καλό προϊόν", "Δεν λειτουργεί"]),
        ("cp932", ["とても良い商品です", "届くのが遅かった"]),
        ("cp1252", ["She is naïve about the price", "Die Jacke ist „groß“ und schön"]),
    ],
)
def test_other_languages_need_no_flag(encoding, texts, tmp_path):
    content = as_csv(rows=list(enumerate(texts))).encode(encoding)
    assert read(tmp_path, "a.csv", content)[1] == texts


@pytest.mark.parametrize("n_rows", [1, 5, 30_000])
@pytest.mark.parametrize(
    "text", ["Le café était bon", "The delivery was late, and it’s not what I ordered", "你好"]
)
def test_one_bad_byte_garbles_no_other_row(text, n_rows, tmp_path):
    content = ("text\n" + f"{text}\n" * n_rows).encode() + b"caf\xe9\nlast\n"
    with pytest.raises(ValueError, match="set --encoding"):
        read(tmp_path, "a.csv", content)
    rows, texts = read(tmp_path, "a.csv", content, encoding="utf-8")
    assert (texts[-3:], rows[-2].problem) == ([text, "", "last"], "bytes of another encoding")


@pytest.mark.parametrize("delimiter", ["\t", ",", ";"])
def test_stray_quotes_swallow_no_rows(delimiter, tmp_path):
    texts = ['"Best phone ever', "Too slow", 'The screen is 6"']
    content = "".join(f"{n}{delimiter}{text}\n" for n, text in enumerate(["text", *texts]))
    with pytest.raises(ValueError, match=r"line 2 join 3 lines .* --no-quotes"):
        read(tmp_path, "a.csv", content)
    assert read(tmp_path, "a.csv", content, quotes=False)[1] == texts
    assert len(read(tmp_path, "a.csv", content, quotes=True)[1]) == 1


@pytest.mark.parametrize(
    "text", ["Well, it broke\nThanks, Ann", "Hi,\n\nit is late", "Was\n1,000 $"]
)
def test_lines_of_prose_in_a_cell_are_no_rows(text, tmp_path):
    assert read(tmp_path, "a.csv", as_csv(rows=[["1", text]]))[1] == [text]
    assert read(tmp_path, "a.csv", as_csv(header=["text", "id"], rows=[[text, "a"]]))[1] == [text]


def test_a_json_array_survives_nan_and_a_damaged_row(tmp_path):
    content = b'[{"text": "a", "n": NaN}, {"text": "caf\xe9"}, {"text": "b"}]'
    assert read(tmp_path, "a.json", content, encoding="utf-8")[1] == ["a", "", "b"]


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.csv", 'text\nOh, yes\n\n""\n"Hi" she said\n', ["Oh, yes", "", '"Hi" she said']),
        ("a.txt", "text\n\n=1, 2\n\n\n", ["text", "", "=1, 2"]),
        ("a.json", '["a", null, 7]', ["a", "", "7"]),
        ("a.csv", "id,text\n", []),
        ("a.csv", "text\nhello\nreview\nbye\n", ["hello", "review", "bye"]),
        (
            "a.txt",
            "Hi\nLike, comment, go\nYes, do\nNo\n",
            ["Hi", "Like, comment, go", "Yes, do", "No"],
        ),
        ("a.csv", "id,text\n1,naïve\n2,ok\n".encode("cp1252"), ["naïve", "ok"]),
        ("a.csv", "text\nOh, yes\nOh, no\n", ["Oh, yes", "Oh, no"]),
        ("a.csv", "A title\n\ntext\na\nb\n", ["a", "b"]),
        ("a.json", '{"text": "Great service", "tags": [{"text": "service"}]}', ["Great service"]),
    ],
)
def test_one_column_or_no_rows(name, content, texts, tmp_path):
    assert read(tmp_path, name, content)[1] == texts


@pytest.mark.parametrize(
    ("name", "bad", "problem"),
    [
        ("a.csv", b'2,"never closed', "broken quotes"),
        ("a.csv", b"2,caf\xe9", "another encoding"),
        ("a.csv", b"2,a comma, unquoted", "3 cells for 2"),
        ("a.jsonl", b'{"text": "cut', "not JSON"),
    ],
)
def test_an_unreadable_row_keeps_its_place_and_its_content(name, bad, problem, tmp_path):
    good = "1,été".encode() if name == "a.csv" else '{"text": "été"}'.encode()
    lines = [b"id,text"] * (name == "a.csv") + [good, bad, good]
    rows, texts = read(tmp_path, name, b"\n".join(lines), encoding="utf-8")
    assert texts == ["été", "", "été"]
    assert problem in rows[1].problem
    kept = ",".join(cell for cell in rows[1].cells if isinstance(cell, str))
    assert kept.encode(errors="surrogateescape") == bad


@pytest.mark.parametrize(
    ("name", "content", "flag", "value"),
    [
        ("a.csv", "id,review,comment\n1,a,b\n", "text_column", ["Review"]),
        ("a.csv", "I like it\nSo do I\n", "header_row", 0),
        ("a.csv", "By,Ann\nid,text\n1,a\n", "header_row", 2),
        ("a.csv", "feedback\nGreat\nMessage\nbad\n", "text_column", ["feedback"]),
        ("a.csv", "Review\nid,text\n1,a\n", "header_row", 2),
        ("a.csv", "Customer,,Review,\nid,name,stars,text\n1,A,5,a\n", "header_row", 2),
        ("a.csv", "Details,,Values\nid,text,stars\n1,a,5\n", "header_row", 2),
        ("a.csv", "A title\n\n,feedback,channel\n0,a,review\n", "text_column", ["feedback"]),
        ("a.xlsx", workbook(a=[["feedback"], ["a"]], b=[["text"], ["b"]]), "sheet", "b"),
        ("a.json", '{"message": "ok", "data": ["a", "b"]}', "text_column", ["message"]),
        ("a.json", '{"message": "ok", "data": {"items": []}}', "text_column", ["message"]),
        ("a.json", '{"review": "a", "tags": [{"text": ""}]}', "text_column", ["review"]),
        ("a.json", '[{"text": ["a"]}]', "text_column", ["text"]),
        ("a.csv", "a;text;b|text|c\n1;2;3|4|5\n", "delimiter", ";"),
        ("a.xlsx", workbook(may=[["text"], ["a"]], june=[["text"], ["b"]]), "sheet", "June"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 12 else "",
)
def test_an_ambiguous_file_names_the_flag_that_settles_it(name, content, flag, value, tmp_path):
    with pytest.raises(ValueError, match="--" + flag.replace("_", "-")):
        read(tmp_path, name, content)
    assert all(read(tmp_path, name, content, **{flag: value})[1])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "empty"),
        ("a.csv", "text\n" + "x" * 1_000_001, "over 1,000,000"),
        ("a.jsonl", json.dumps({"text": "x" * 1_000_001}), "over 1,000,000"),
        ("a.json", '[{"text": "a"}, {"text"', "element 2"),
        ("a.json", "[" * 2000 + "]" * 2000, "nested over 100 deep"),
        ("a.json", '{"a":' * 2000 + "1" + "}" * 2000, "nested over 100 deep"),
        ("a.jsonl", '{"text": "a", "b": ' + "[" * 101 + "]" * 101 + "}", "nested over 100 deep"),
        ("a.xlsx", edited(workbook(a=[["text"]]), {SHEET: ("</row>", "")}), "not a readable"),
        ("a.xlsx", edited(THREE, {SHEET: ('<row r="3"', '<row r="2"')}), "row 2 follows row 2"),
        ("a.xlsx", edited(THREE, {SHEET: ('<c r="A3"', '<c r="A1"')}), "A1 is out of place"),
        ("a.xlsx", edited(THREE, {SHEET: ('<row r="3"', '<row xmlns="x" r="3"')}), "is damaged"),
        ("a.csv", "text" + ",a" * 20_000, "over 16,384 columns"),
        ("a.jsonl", "\n".join(f'{{"k{n}": 1}}' for n in range(20_000)), "16,384 different keys"),
        ("a.xlsx", "id,text", "not a readable xlsx"),
        ("a.parquet", "id,text", "cannot read"),
        ("a.xls", b"\xd0\xcf\x11\xe0", "old or encrypted Excel"),
    ],
    ids=lambda value: str(value)[:12],
)
@pytest.mark.usefixtures("default_recursion_limit")
def test_files_that_cannot_be_read_say_why(name, content, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, name, content)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "id,channel,feedback\n1,email,a\n2,tweet,b\n"),
        ("a.csv", "channel,feedback\nemail,a\n\ntext,b\n"),
        ("a.csv", "channel,feedback\r\r\ntweet,a\r\r\nemail,b\r\r\n"),
        ("a.csv", "channel, feedback\ncomment, a\nemail, b\n"),
        ("a.xlsx", workbook(a=[["id", "feedback"], [1, "a", "tweet"], [2, "b", "email"]])),
        ("a.json", '[["channel", "feedback"], ["text", "a"], ["email", "b"]]'),
    ],
    ids=lambda value: str(value)[:24] * isinstance(value, str),
)
def test_a_cell_that_reads_like_a_columns_name_is_data(name, content, tmp_path):
    with pytest.raises(ValueError, match=r"only .*'feedback'.*--text-column"):
        read(tmp_path, name, content)
    assert read(tmp_path, name, content, text_column=["feedback"])[1] == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "content", "column"),
    [
        ("a.csv", "Report,May\nType,Review\nBy,Ann\n\nid,text,stars\n1,a,5\n2,b,1\n", None),
        ("a.csv", "sep=;\nid;feedback\n1;a\n2;b\n", ["2"]),
        ("a.xlsx", workbook(a=[[None, None, "Title"], ["id", "text"], [1, "a"], [2, "b"]]), None),
        ("a.csv", "Name:,Your feedback\nAnn,a\nBob,b\n", ["2"]),
        ("a.csv", "id,Feedback 2024-01-05\n1,a\n2,b\n", ["2"]),
        ("a.csv", "Feedback\n\na\nb\n", ["1"]),
        ("a.xlsx", workbook(a=[["id", "feedback"], ["x", "a", "ask"], ["y", "b", "no"]]), ["2"]),
        ("a.json", '{"message": "ok", "data": [{"message": "a"}, {"message": "b"}]}', ["message"]),
    ],
    ids=lambda value: str(value)[:24] * isinstance(value, str),
)
def test_no_row_is_lost_or_gained_at_the_top(name, content, column, tmp_path):
    assert read(tmp_path, name, content, text_column=column)[1] == ["a", "b"]


def test_what_is_held_in_memory_has_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_OBJECT_MB", 1)
    monkeypatch.setattr(xlsx, "MAX_PART_MB", 1)
    with pytest.raises(ValueError, match="one JSON object may have 1 MB"):
        read(tmp_path, "a.json", json.dumps({"data": [{"text": "a" * 1000}] * 1000}))
    with pytest.raises(ValueError, match=r"sharedStrings\.xml unpacks to over 1 MB"):
        read(tmp_path, "a.xlsx", edited(THREE, {"xl/sharedStrings.xml": ("", " " * 10**6 + " ")}))


def test_a_cell_without_a_value_is_no_text(tmp_path):
    book = openpyxl.Workbook()
    for row in ["n", "text"], ["=1+1", "a"], [1, '=UPPER("b")'], [2, "#REF!"], [3, 10**10]:
        book.active.append(row)
    book.active["B5"].number_format = "yyyy-mm-dd"
    book.save(file := io.BytesIO())
    rows, texts = read(tmp_path, "a.xlsx", file.getvalue())
    assert texts == ["a", "", "", "10000000000"]
    assert [row.cells[1] for row in rows] == ["a", '=UPPER("b")', "#REF!", 10**10]


def test_a_damaged_stream_is_refused(tmp_path):
    book = bytearray(workbook(a=[["text"], ["a"]]))
    book[book.index(SHEET.encode()) + len(SHEET)] = 0xFF  # no such kind of deflate block
    with pytest.raises(ValueError, match=r"not a readable xlsx workbook .*decompressing"):
        read(tmp_path, "a.xlsx", bytes(book))
    pq.write_table(pa.table({"text": ["a"]}), file := io.BytesIO())
    with pytest.raises(ValueError, match="not a readable Parquet file"):
        read(tmp_path, "a.parquet", b"PAR1" + b"\xff" * 8 + file.getvalue()[12:])


def test_a_fault_of_ours_is_not_blamed_on_the_workbook(tmp_path, monkeypatch):
    monkeypatch.setattr(xlsx, "_value", lambda *_: {}["ours"])
    with pytest.raises(KeyError):
        read(tmp_path, "a.xlsx", workbook(a=[["text"]]))


def test_a_sheets_extent_is_that_of_its_values(tmp_path, monkeypatch):
    def book(cell):
        far = f'<row r="900">{cell}</row></sheetData>'
        return edited(workbook(a=[["text"], ["a"]]), {SHEET: ("</sheetData>", far)})

    monkeypatch.setattr(xlsx, "MAX_EXTENT", 40_000)
    rows, _ = read(tmp_path, "a.xlsx", book('<c r="XFD900" s="0"/>'))
    assert [row.cells for row in rows] == [["a"]]
    with pytest.raises(ValueError, match="by row 900, 16,384 columns make over 40,000 cells"):
        read(tmp_path, "a.xlsx", book('<c r="XFD900"><v>1</v></c>'))


def test_excels_escapes_are_undone_once(tmp_path):
    stored = ["text", "Due_x005F_x0020_Date", "Due_x0020_Date", "a_x000D_b", "_x005F_x000D_"]
    items = "".join(f"<si><t>{text}</t></si>" for text in stored)
    cells = "".join(f'<row><c t="s"><v>{i}</v></c></row>' for i in range(len(stored)))
    book = workbook(a=[])
    parts = {SHEET: ("<sheetData>", "<sheetData>" + cells)}
    parts["xl/strings.xml"] = (
        "",
        f'<sst xmlns="{openpyxl.xml.constants.SHEET_MAIN_NS}">{items}</sst>',
    )
    entry = f'<Override PartName="/xl/strings.xml" ContentType="{xlsx.SHARED_STRINGS}"/><Override'
    parts["[Content_Types].xml"] = "<Override", entry
    texts = read(tmp_path, "a.xlsx", edited(book, parts))[1]
    assert texts == ["Due_x0020_Date", "Due_x0020_Date", "a\rb", "_x000D_"]


def test_standard_input_is_closed_on_disk_before_it_is_read(monkeypatch):
    """Windows cannot open a temporary file that is open."""
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(workbook(a=[["text"], ["a"]]))))
    with open_table(Path("-"), ReadOptions()) as table:
        held = [Path(file.path).parent for file in psutil.Process().open_files()]
        assert table.path.parent.name.startswith("semkernel-")
        assert table.path.parent.resolve() not in held
        assert list(Texts(table, ReadOptions(["1"]))) == ["a"]
    assert not table.path.parent.exists()


def test_a_sheets_cells_read_as_they_show(tmp_path):
    book, day = openpyxl.Workbook(), datetime.datetime(2026, 1, 2)
    book.active.append(["id", "day", "sum", "text"])
    book.active.append([7, day, "=1+1", 42])
    book.active["A2"].number_format = "000"
    book.save(file := io.BytesIO())
    rows, texts = read(tmp_path, "a.xlsx", file.getvalue())
    assert (rows[0].cells, texts) == (["007", day, "=1+1", 42], ["42"])


@settings(max_examples=40)
@given(
    st.lists(st.text() | st.integers() | st.floats(allow_nan=False), min_size=1), st.integers(4, 30)
)
def test_a_json_array_may_be_cut_anywhere_between_blocks(tmp_path_factory, values, block):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records, "_BLOCK", block)
        rows, _ = read(tmp_path_factory.mktemp("json"), "a.json", json.dumps(values, indent=1))
    assert [row.cells[0] for row in rows] == values


def test_a_float32_in_parquet_reads_as_it_prints(tmp_path):
    column = pa.array([0.1, 1234567, None], pa.float32())
    pq.write_table(pa.table({"price": column}), path := tmp_path / "in.parquet")
    with open_table(path, ReadOptions()) as table:
        assert [row.cells for row in table.rows()] == [[0.1], [1234567], [None]]
    pq.write_table(
        pa.table({"all": pa.array([[{"a": 0.1}], None], pa.list_(pa.struct({"a": pa.float32()})))}),
        path,
    )
    with open_table(path, ReadOptions()) as table:
        assert [row.cells for row in table.rows()] == [[[{"a": 0.1}]], [None]]

import decimal
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from semkernel.engine.predictions import result_columns
from semkernel.files import writing
from semkernel.files.formats import open_table
from semkernel.files.table import ReadOptions, as_text
from semkernel.files.texts import Texts


def convert(source, target, escapes=False):
    with open_table(source, ReadOptions()) as table, target.open("wb") as file:
        format = writing.output_format(target, None, table, 1)
        writing.write(
            file, format, table, {"p": float}, [[0.5]] * table.n_rows, escapes_formulas=escapes
        )
    return target


def json_file(folder, objects):
    (folder / "in.jsonl").write_text("\n".join(map(json.dumps, objects)))
    return folder / "in.jsonl"


@pytest.mark.parametrize("format", writing.OUTPUT_FORMATS)
@settings(max_examples=20)
@given(st.lists(st.text(min_size=1), min_size=1, max_size=5))
@example(["007", "=1+1", " a\r\nb\t", "\x1b[31m", "_x0041_", "#N/A", "1e5", '"'])
def test_any_text_survives_any_format(tmp_path_factory, format, texts):
    folder = tmp_path_factory.mktemp("round")
    source = json_file(folder, [{"text": text} for text in texts])
    with open_table(convert(source, folder / f"out.{format}"), ReadOptions()) as table:
        assert table.columns == ["text", "p"]
        assert list(Texts(table, ReadOptions(["1"]))) == texts


AWKWARD = st.sampled_from(["text", "tweet", "# a", "a:", "sep=;", "_x000D_", "1", '"', ", ", "\r"])
TEXTS = st.lists(AWKWARD | st.text(max_size=4), max_size=3).map("".join)
CELLS = TEXTS | st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False)
CELLS |= st.lists(st.dictionaries(TEXTS, st.integers(), max_size=2), max_size=2)


@pytest.mark.parametrize("format", writing.OUTPUT_FORMATS)
@settings(max_examples=20)
@given(st.lists(st.tuples(CELLS, CELLS, CELLS), min_size=1, max_size=5))
@example([(2**53 + 1, 2**53, True), (0.1 + 0.2, 0.5, 2)])
def test_any_table_survives_any_format(tmp_path_factory, format, rows):
    folder, names = tmp_path_factory.mktemp("round"), ["id", "feedback", "more"]
    source = json_file(folder, [dict(zip(names, row, strict=True)) for row in rows])
    with open_table(convert(source, folder / f"out.{format}"), ReadOptions()) as table:
        assert table.columns == [*names, "p"]
        for row, (cells, problem) in zip(rows, table.rows(), strict=True):
            assert problem is None
            for cell, found in zip([*row, 0.5], cells, strict=True):
                assert found == cell or (as_text(found) == as_text(cell) and "json" not in format)


@pytest.mark.parametrize(
    "text", [" line\r\n" * 4600, "\x1b" * 32_767, "😀" * 16_383], ids=["crlf", "escapes", "emoji"]
)
def test_xlsx_holds_a_long_cell_whole(text, tmp_path):
    target = convert(json_file(tmp_path, [{"text": text}]), tmp_path / "out.xlsx")
    with open_table(target, ReadOptions()) as table:
        assert list(Texts(table, ReadOptions(["1"]))) == [text]


@pytest.mark.parametrize(
    "row", [{"text": "x" * 32_768}, {"text": "😀" * 16_384}, {"x" * 32_768: ""}], ids="abc"
)
def test_a_cell_too_long_for_xlsx_is_refused_before_writing(row, tmp_path):
    with (
        open_table(json_file(tmp_path, [row]), ReadOptions()) as table,
        pytest.raises(ValueError, match=r"32,767 .* not 32,768"),
    ):
        writing.output_format(tmp_path / "out.xlsx", None, table, 1)


def test_numbers_that_no_float_holds_are_written_as_they_came(tmp_path):
    numbers = [
        "0.5",
        "9007199254740993",
        "1e400",
        "1e-400",
        "0.12345678901234567890",
        "1e" + "9" * 30,
    ]
    source = tmp_path / "in.jsonl"
    source.write_text("".join(f'{{"n": {number}}}\n' for number in numbers))
    lines = convert(source, tmp_path / "o.jsonl").read_text().splitlines()
    assert lines == [f'{{"n": {number}, "p": 0.5}}' for number in numbers]
    assert pq.read_table(convert(source, tmp_path / "o.parquet"))["n"].to_pylist() == numbers


def test_xlsx_holds_no_formula_and_no_rounded_id(tmp_path):
    source = json_file(tmp_path, [{"text": "=HYPERLINK(1)", "=A1": 2**60 + 1}])
    sheet = openpyxl.load_workbook(convert(source, tmp_path / "out.xlsx")).active
    assert [[cell.data_type for cell in row] for row in sheet] == [["s"] * 3, ["s", "s", "n"]]
    assert sheet["B2"].value == str(2**60 + 1)


def test_parquet_keeps_its_types(tmp_path):
    columns = {
        "text": pa.array(["a", None]).dictionary_encode(),
        "when": pa.array([1, 2], pa.timestamp("ns", "UTC")),
        "price": [decimal.Decimal("1.10"), None],
        "tags": [[{"x": 1}], []],
    }
    pq.write_table(table := pa.table(columns), tmp_path / "in.parquet")
    result = pq.read_table(convert(tmp_path / "in.parquet", tmp_path / "out.parquet"))
    assert result.drop_columns("p").equals(pq.read_table(tmp_path / "in.parquet"))
    assert result.column_names == [*table.column_names, "p"]


def test_json_keeps_its_values_and_its_gaps(tmp_path):
    objects = [{"text": "a", "n": 1, "meta": {"k": [1]}}, {"text": None, "n": "x", "big": 2**70}]
    source = json_file(tmp_path, objects)
    assert json.loads(convert(source, tmp_path / "o.json").read_text()) == [
        o | {"p": 0.5} for o in objects
    ]
    columns = pq.read_table(convert(source, tmp_path / "o.parquet")).to_pydict()
    assert (columns["n"], columns["big"]) == (["1", "x"], [None, str(2**70)])


def test_new_columns_never_take_an_input_columns_name():
    added = result_columns(["joy"], ["Confidence", "sk_p_joy"])
    assert list(added)[:2] == ["sk_sk_prediction", "sk_sk_confidence"]


RUN = ["=1+1", " \t=A1", "+cmd|' /C calc'!A0", "-2+LOG10(3)", "@SUM(1)", "@SUM (1)", "+ sum (1)"]
RUN += ["-1\n+HYPERLINK(A1)", "+'[a.xlsx]b'!A1", "＝1"]
PLAIN = ["-5", "+1e3", "-0.5", "@ann thanks!", "@ann see you (soon)", "+1 (555) 0100", "- a", "a=1"]


@pytest.mark.parametrize("format", ["csv", "tsv"])
def test_a_spreadsheet_runs_no_text(format, tmp_path):
    source = json_file(tmp_path, [{"text": text, "=A1": 1} for text in RUN + PLAIN])
    with open_table(convert(source, tmp_path / f"out.{format}", True), ReadOptions()) as table:
        assert table.columns == ["text", "'=A1", "p"]
        assert list(Texts(table, ReadOptions())) == ["'" + text for text in RUN] + PLAIN


@pytest.mark.parametrize(("encoding", "has_mark"), [("utf-8", 0), ("utf-8-sig", 1), ("utf-16", 1)])
def test_a_byte_order_mark_is_kept(encoding, has_mark, tmp_path):
    (tmp_path / "in.csv").write_text("id,text\n1,été\n", encoding)
    written = convert(tmp_path / "in.csv", tmp_path / "out.csv").read_bytes().decode()
    assert written == "\ufeff" * has_mark + "id,text,p\r\n1,été,0.5\r\n"
    assert convert(tmp_path / "in.csv", tmp_path / "out.jsonl").read_bytes().startswith(b"{")

import decimal
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from semkernel.classifier.predictions import result_columns
from semkernel.files import writing
from semkernel.files.formats import open_table
from semkernel.files.table import ReadOptions


def convert(source, target):
    with open_table(source, ReadOptions()) as table, target.open("wb") as file:
        format = writing.output_format(target, None, table, 1)
        writing.write(file, format, table, {"p": float}, [[0.5]] * table.n_rows)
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
        assert list(table.texts([0])) == texts


def test_xlsx_holds_no_formula_and_no_rounded_id(tmp_path):
    source = json_file(tmp_path, [{"text": "=HYPERLINK(1)", "=A1": 2**60 + 1}])
    sheet = openpyxl.load_workbook(convert(source, tmp_path / "out.xlsx")).active
    assert [[cell.data_type for cell in row] for row in sheet] == [["s"] * 3, ["s", "s", "n"]]
    assert sheet["B2"].value == str(2**60 + 1)
    with pytest.raises(ValueError, match="32,767"):
        convert(json_file(tmp_path, [{"text": "x" * 40_000}]), tmp_path / "long.xlsx")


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

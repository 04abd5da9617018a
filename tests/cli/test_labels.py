import shutil
from pathlib import Path

import pytest

import semkernel as sk
from semkernel.cli.label_options import given_labels
from tests.generation import tiny
from tests.models.families import model_of

pytestmark = pytest.mark.filterwarnings("ignore:the model put only")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    model_of("qwen3").save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def answered(answers, column="label"):
    rows = [f"Meal {i} was fine.,{answer}\n" for i, answer in enumerate(answers)]
    Path("in.csv").write_text(f"text,{column}\n" + "".join(rows))
    return "in.csv"


@pytest.mark.parametrize("labels", [[], ["--labels", "1,2,3"]])
def test_answers_as_pandas_saves_a_column_with_gaps(cli, model, labels):
    file = answered(["1.0", "2.0", "3.0"] * 4 + ["", "NA", "nan"])
    said = cli("fit", file, "-m", model, "-o", "c.json", *labels, code=0 if labels else 1).err
    if labels:
        assert "3 of 15 rows lack a text or an answer ('NA' in 1, 'nan' in 1;" in said
        assert sk.Classifier.load("c.json").classes_.tolist() == ["1", "2", "3"]
    else:
        assert "the answers are '1', '2', '3'," in said


def test_a_marker_is_a_label_if_it_is_given_as_one(cli, model):
    said = cli("fit", answered(["NA", "EU"] * 6), "-m", model, "-o", "c.json", "-l", "NA,EU").err
    assert "Fitted on 12 texts with answers" in said


def test_lists_as_pandas_writes_them(cli, model):
    file = answered(["\"['joy', 'fear']\"", "['joy' 'anger']", "[]", "['fear']"] * 3)
    cli("fit", file, "-m", model, "-o", "c.json", "--multi-label")
    assert sk.Classifier.load("c.json").classes_.tolist() == ["anger", "fear", "joy"]


def test_a_saved_classifiers_labels_keep_their_type(cli, model):
    sk.Classifier(model, [True, False]).save("a.json")
    cli("fit", answered([1, 0] * 6), "-c", "a.json", "-o", "b.json")
    assert repr(sk.Classifier.load("b.json").classes_.tolist()) == "[True, False]"


def test_a_column_of_labels(tmp_path):
    (path := tmp_path / "l.csv").write_text('Label\n"joy, mostly"\nfear\n')
    assert list(given_labels(None, path).words) == ["joy, mostly", "fear"]


@pytest.mark.parametrize("file", ["model.safetensors", "tokenizer.json"])
def test_a_damaged_model_is_one_line(cli, model, file):
    Path(shutil.copytree(model, "copy"), file).write_text("{}")
    assert "error: cannot load" in cli("explain", "Hi", "-l", "a,b", "-m", "copy", code=1).err


def test_answers_in_another_column_are_pointed_to(cli, model):
    command = "fit", answered(["a", "b"] * 6, "team"), "-m", model, "-o", "c.json"
    assert "--label-column" in cli(*command, code=1).err
    assert "--label-column" in cli(*command, "-l", "a,b").err


def test_a_yaml_file_gives_descriptions(cli, model):
    Path("labels.yaml").write_text("fraud: Lost or stolen cards\nno: [nope, never]\n1.10: null\n")
    shown = cli("explain", "Hi", "--labels-file", "labels.yaml", "-m", model, "--show-prompt").out
    assert "fraud (Lost or stolen cards), nope, 1.10." in shown


@pytest.mark.parametrize(
    "text", ["labels:\n- a: First\n- b\n", "\ufeff# Ours\r\n---\r\na: >\r\n  First\r\nb:\r\n"]
)
def test_other_ways_to_write_yaml(tmp_path, text):
    (path := tmp_path / "l.yml").write_bytes(text.encode())
    assert given_labels(None, path) == ({"a": ["a"], "b": ["b"]}, {"a": "First"})


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("l.yaml", "a: x\na: y\n", "'a' is given twice"),
        ("l.json", '{"a": "x", "a": "y"}', "'a' is given twice"),
        ("l.yaml", "a:\n  b: x\n", "label 1: expected `name: description`"),
        ("l.yaml", "labels: [a, b]\nversion: 1\n", "other keys"),
        ("l.yaml", "a: [x\n", "cannot read l.yaml"),
        ("l.json", "[" * 2000, "cannot read l.json"),
        ("l.csv", "name,description\na,First\n", "several columns"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_label_files(cli, name, text, message):
    Path(name).write_text(text)
    assert message in cli("explain", "Hi", "--labels-file", name, code=1).err

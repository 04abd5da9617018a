import csv
import io
import json
import os
import pty
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import semkernel as sk
from tests.conftest import T5
from tests.files.test_reading import workbook
from tests.samples import EXAMPLE_FILE, LABELS, read_csv, write_csv

pytestmark = pytest.mark.hub
TASK = ["--labels", ",".join(LABELS), "--model", T5]
PROGRAM = [sys.executable, "-m", "semkernel"]


@pytest.mark.quick
def test_a_file_gets_its_columns_and_the_classifiers_probabilities(cli):
    result = cli("classify", EXAMPLE_FILE, *TASK, "-o", "out.csv")
    given, rows = read_csv(EXAMPLE_FILE), read_csv(Path("out.csv"))
    assert (result.out, os.listdir()) == ("", ["out.csv"])
    assert [dict(list(row.items())[:3]) for row in rows] == given
    expected = sk.Classifier(T5, LABELS).predict_proba([row["text"] for row in given])
    found = [[float(row[f"p_{label}"]) for label in LABELS] for row in rows]
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert [row["prediction"] for row in rows] == [LABELS[i] for i in expected.argmax(1)]


def test_a_pipe_gets_data_only():
    lines = "I am so happy\n\nI am furious, really\n"
    done = subprocess.run(
        [*PROGRAM, "classify", *TASK], input=lines, capture_output=True, text=True
    )
    rows = list(csv.DictReader(io.StringIO(done.stdout)))
    assert [(row["prediction"], row["prediction_note"]) for row in rows] == [
        ("joy", ""),
        ("", "empty text"),
        ("anger", ""),
    ]
    assert "3 rows; empty text: 1" in done.stderr


def test_a_terminal_gets_a_table_in_which_text_stays_text(tmp_path):
    source = write_csv(tmp_path / "in.csv", [["text"], ["\x1b]0;x\x07 [bold]glad[/bold] :smile:"]])
    ours, theirs = pty.openpty()
    environment = os.environ | {"COLUMNS": "120"}
    subprocess.run(
        [*PROGRAM, "classify", source, *TASK], stdout=theirs, env=environment, check=True
    )
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours), os.close(theirs)
    assert r"\x1b]0;x\x07 [bold]glad[/bold] :smile:" in shown
    assert "\x1b]" not in shown
    assert "p_joy" not in shown


@pytest.mark.quick
def test_bad_rows_are_marked_and_counted(cli):
    Path("in.jsonl").write_text('{"text": "Yay", "prediction": 1}\n{"text": \n{"text": " "}\n')
    result = cli("classify", "in.jsonl", *TASK, "--min-confidence", "1")
    rows = [json.loads(line) for line in result.out.splitlines()]
    notes = [row["sk_prediction_note"] for row in rows]
    assert notes == ["abstained", "unreadable: not JSON", "empty text"]
    assert (rows[0]["prediction"], rows[1]["unreadable_line"]) == (1, '{"text": ')
    assert "abstained: 1; unreadable: 1; empty text: 1" in result.err


def test_every_prompt_is_shown(cli):
    command = ["-l", "joy,fear", "-m", T5, "--show-prompt"]
    shown = cli("classify", EXAMPLE_FILE, *command).out
    assert "--- prompt 1 of 2 ---\nWhich label" in shown
    assert "--- prompt 2 of 2 ---\nWhat is the emotion" in shown
    templates = ["--template", "{text} {labels}?", "--template", "{labels}? {text}"]
    shown = cli("explain", "Yay", *command, *templates).out
    assert shown.startswith(
        "--- prompt 1 of 2 ---\nYay joy, fear?\n\n--- prompt 2 of 2 ---\njoy, fear? Yay\n"
    )
    assert "prompt 2: 50.0% of the votes" in shown


@pytest.mark.hub
def test_labels_with_words_examples_and_the_prompt(cli):
    write_csv(Path("shots.csv"), [["Text", "Label"], ["Hooray", "up, high"]])
    labels = '"up, high=happy|glad", down=sad'
    options = ["-l", labels, "-m", T5, "--examples", "shots.csv", "--question", "Mood?"]
    prompt = cli("classify", EXAMPLE_FILE, *options, "--show-prompt").out
    assert "1 of 2 ---\nMood? Answer with one of these labels: happy, sad." in prompt
    assert "Text: Hooray\nLabel: happy\n\nText: I got the job" in prompt


@pytest.mark.parametrize(
    ("encoding", "said"), [("utf-8", None), ("cp1252", "cp1252"), ("utf-16", "utf-16")]
)
def test_an_encoding_other_than_utf_8_is_said(cli, encoding, said):
    Path("in.csv").write_text("text\nCafé très bon\n", encoding=encoding)
    Path("labels.txt").write_text("café\ntea\n", encoding=encoding)
    result = cli("classify", "in.csv", "--labels-file", "labels.txt", "-m", T5, "--show-prompt")
    assert "café, tea.\n\nText: Café très bon\n" in result.out
    notices = [line for line in result.err.splitlines() if line.startswith("Reading")]
    how = f" as {said}" if said else ""
    assert notices == [f"Reading labels.txt{how}"] * bool(said) + [
        f"Reading in.csv{how}: texts from 'text'"
    ]


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        (
            "a.csv",
            "May\n\nsubject,body\na,b",
            "2 lines above the header; texts from 'body', not 'su",
        ),
        (
            "a.tsv",
            'id\ttext\n1\t"a\nb\n6"',
            "quotes join several lines into one row, at line 2",
        ),
        ("a.json", '{"by": "Ann", "posts": [{"text": "a"}]}', "rows from 'posts', not 'by'"),
        ("a.xlsx", workbook(may=[["text"], ["a"]]), "sheet 'may', not 'Sheet'; texts from 'text'"),
    ],
    ids=["csv", "tsv", "json", "xlsx"],
)
def test_what_is_passed_over_is_said_before_the_model_loads(cli, name, content, said):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    Path("no-model").mkdir()
    assert said in cli("classify", name, "-l", "a,b", "-m", "no-model", code=1).err.splitlines()[0]


def test_a_csv_keeps_its_mark_and_runs_no_text(cli):
    Path("in.csv").write_text("text\n=1+1\n-5\n", "utf-8-sig")
    assert "1 cells got a leading apostrophe" in cli("classify", "in.csv", *TASK, "-o", "a.csv").err
    assert Path("a.csv").read_text().startswith("\ufefftext,")
    assert "\n'=1+1," in Path("a.csv").read_text()
    result = cli("classify", "in.csv", *TASK, "--keep-formulas")
    assert result.out.startswith("text,")
    assert "\n=1+1," in result.out


def test_a_folder_becomes_a_folder(cli):
    Path("in/may").mkdir(parents=True)
    Path("in/may/a.txt").write_text("I am furious\n")
    Path("in/b.jsonl").write_text('{"text": "I am so happy"}\n')
    Path("in/c.ods").touch()
    assert "leaving out 'c.ods'" in cli("classify", "in", *TASK, "-o", "out").err
    assert read_csv(Path("out/may/a.txt.csv"))[0]["prediction"] == "anger"
    assert json.loads(Path("out/b.jsonl").read_text())["prediction"] == "joy"
    Path("in/may/a.txt.csv").write_text("text\nHi\n")
    assert "would both be written" in cli("classify", "in", *TASK, "-o", "new", code=1).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("gone.csv -l a,b", "gone.csv: No such file"),
        ("in.csv", "cannot load the model"),
        ("in.csv -l a,a", "given twice"),
        ("in.csv -l a", "at least two"),
        ("in.csv -l " + ",".join(map(str, range(1025))), "1 to 1024"),
        ("in.csv -l a,b --text-column body", "no column 'body', only 'text'"),
        ("in.csv -l a,b -o in.csv --overwrite", "also an input"),
        ("in.csv -l a,b -o link.csv --overwrite", "also an input"),
        ("in.csv -l a,b -o old.csv", "--overwrite"),
        ("in.csv -l a,b -o old.csv --resume", "--overwrite"),
        ("in.csv -l a,b -o out.doc", "csv, tsv"),
        ("in.csv -l a,b -o gone/out.csv", "no folder gone"),
        ("in.csv -l a,b --resume", "-o"),
        ("in.csv -l a,b --method best", "method must be"),
        ("in.csv -c in.csv", "not a saved classifier"),
        ("in.csv -l a,b -o out.csv", "cannot load the model"),
    ],
    ids=lambda value: value[:40],
)
def test_a_mistake_gets_one_line_and_harms_no_file(cli, arguments, message):
    Path("in.csv").write_text("text\nHi\n"), Path("old.csv").write_text("old")
    Path("link.csv").symlink_to("in.csv"), Path("no-model").mkdir()
    result = cli("classify", *arguments.split(), "--model", "no-model", code=1)
    [error] = [line for line in result.err.splitlines() if not line.startswith(("Load", "Read"))]
    assert message in error
    assert (result.out, len(os.listdir())) == ("", 4)
    assert (Path("in.csv").read_text(), Path("old.csv").read_text()) == ("text\nHi\n", "old")


def test_explain_lists_the_votes(cli):
    assert "share of votes" in cli("explain", "I am so happy", *TASK).out
    found = json.loads(cli("explain", "I am so happy", *TASK, "--json").out)
    assert found["votes"][0]["label"] == found["prediction"] == "joy"


def test_doctor(cli, monkeypatch):
    assert "works" in next(
        x for x in cli("doctor", "--require", "cpu").out.split("\n") if x.startswith("cpu")
    )
    assert "built cpu" in cli("doctor", "--build").out
    assert "9.0 or sm_90" in cli("doctor", "--build", "--arch", "hopper", code=1).err
    monkeypatch.setattr("semkernel.ops.weights.round_to_float32", lambda tau: tau + 0.1)
    assert "wrong" in cli("doctor", code=1).out


@pytest.mark.parametrize(
    ("module", "arguments", "extra"),
    [
        ("pyarrow", ["classify", EXAMPLE_FILE, *TASK, "-o", "a.parquet"], "parquet"),
        ("ray", ["classify", EXAMPLE_FILE, "--ray", *TASK], "ray"),
        ("httpx2", ["classify", EXAMPLE_FILE, *TASK, "--server", "http://127.0.0.1"], "server"),
        ("matplotlib", ["evaluate", EXAMPLE_FILE, "--report", "a.html"], "report"),
        ("accelerate", ["train", EXAMPLE_FILE, "-o", "model"], "train"),
    ],
)
def test_a_missing_extra_gives_the_command_that_installs_it(
    cli, monkeypatch, module, arguments, extra
):
    monkeypatch.setattr(
        "semkernel._utils.extras.find_spec", lambda name: None if name == module else name
    )
    assert f"pip install 'semkernel[{extra}]'" in cli(*arguments, code=1).err


@pytest.mark.parametrize(
    ("flags", "advice"),
    [([], "check that the labels suit"), (["--template", "{text}"], "list them in the prompt")],
)
def test_the_advice_on_low_label_mass_fits_the_prompt(cli, tiny_folder, monkeypatch, flags, advice):
    monkeypatch.setattr("semkernel.cli.labelling.LOW_LABEL_MASS", 2)
    Path("in.txt").write_text("Hello")
    with warnings.catch_warnings(action="always"):
        assert advice in cli("classify", "in.txt", "-m", tiny_folder, "-l", "joy,fear", *flags).err

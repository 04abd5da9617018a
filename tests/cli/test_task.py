"""Columns as records, and `--task`."""

import json
from pathlib import Path

import pytest
import yaml

import semkernel as sk
from tests.conftest import T5, load_model
from tests.samples import ANSWERS, TEXTS

pytestmark = pytest.mark.hub
MODEL = ["-m", T5, "--method", "constrained"]
TASK = """\
question: Who answers?
system: You sort tickets.
columns: [subject, body]
labels:
  fraud: Lost or stolen cards
  no:
"""


@pytest.fixture
def shown(cli):
    Path("in.csv").write_text("Exported today\n\nid,Subject,BODY\n1,,\n2,Card stolen,Call me.\n")
    return lambda *flags, **more: cli("classify", "in.csv", *MODEL, "--show-prompt", *flags, **more)


@pytest.mark.parametrize(
    ("flags", "ending"),
    [
        (
            ["--text-column", "subject", "--text-column", "3"],
            "\nsubject: Card stolen\nBODY: Call me.",
        ),
        (["--template", "{body} ({subject})"], "Call me. (Card stolen)"),
        (["--template", "{subject}: {text}"], "Card stolen: Call me."),
        (["--template", "{text} { other }"], "Call me. { other }"),
    ],
)
def test_columns_fill_the_prompt(shown, flags, ending):
    result = shown("-l", "a,b", *flags)
    assert result.out.endswith(ending + "\n")


def test_a_field_without_a_column_is_refused(shown):
    assert "template's {title}" in shown("-l", "a,b", "--template", "{title} {text}", code=1).err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_task_is_its_flags(shown, encoding):
    Path("task.yaml").write_text(TASK.replace("Who ", "Who\xa0"), encoding, newline="\r\n")
    assert shown("--task", "task.yaml").out == (
        "You sort tickets.\n\nWho answers? Answer with one of these labels: "
        "fraud (Lost or stolen cards), no.\n\nText:\nsubject: Card stolen\nbody: Call me.\n"
    )
    changed = shown("--task", "task.yaml", "--question", "Which?", "--text-column", "body").out
    assert "\nWhich? " in changed
    assert changed.endswith("Text: Call me.\n")


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("labels: [a, b]\nqestion: Why?", "no key 'qestion'; it has question"),
        ("labels: [a, b]\nlabels: [c, d]", "line 2: 'labels' is given twice"),
        ("labels: [a, b]\ncolumns: {a: b}", "columns: input should be a valid list"),
        ("labels: [a, b]\ndescriptions: {c: Third}", "'c' is not one of the labels"),
        ("labels: [a, b]\ntemplate: {body}", "template: input should be"),
        ("- a\n- b", "expected keys"),
        ("labels: [a, b", "line 1"),
        ("question: Why?", "give the labels"),
    ],
)
def test_a_faulty_task(shown, content, said):
    Path("task.yaml").write_text(content)
    assert said in shown("--task", "task.yaml", code=1).err


def test_a_saved_classifier_finds_its_columns(cli):
    rows = [{"to": "us", "note": t, "label": a} for t, a in zip(TEXTS[:12], ANSWERS, strict=False)]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    columns = ["--text-column", "to", "--text-column", "note"]
    leak = cli("fit", "in.jsonl", *columns, "--text-column", "label", "-o", "c.json", code=1)
    assert "shown the answers" in leak.err
    cli("fit", "in.jsonl", *MODEL, *columns, "-o", "c.json")
    shown = cli("classify", "in.jsonl", "-c", "c.json", "--show-prompt").out
    assert shown.endswith(f"Text:\nto: us\nnote: {TEXTS[0]}\n")
    assert (
        "fitted or trained on these rows" in cli("evaluate", "in.jsonl", "-c", "c.json", code=1).err
    )


QUESTIONS = """\
columns: [subject, body]
questions:
  liked: {type: noul, instructions: "Did the writer like the film?"}
  tone:
    type: choice
    instructions: What is the sentiment?
    criteria: {positive: , negative: Unhappy}
  stars: {type: score, instructions: "How is it?", criteria: [bad, ok, good]}
"""


@pytest.fixture
def asked(cli):
    Path("task.yaml").write_text(QUESTIONS)
    Path("in.csv").write_text("id,subject,body\n1,Film,I loved it.\n2,,\n")
    return lambda *flags, **more: cli(*flags, "--task", "task.yaml", "-m", T5, **more)


def test_each_question_gets_its_columns(asked):
    result = asked("classify", "in.csv", "-o", "out.jsonl")
    row, empty = map(json.loads, Path("out.jsonl").read_text().splitlines())
    assert " ".join(row) == (
        "id subject body liked tone tone_confidence tone_p_positive tone_p_negative stars "
        "stars_confidence stars_p_0 stars_p_1 stars_p_2 label_mass prediction_note"
    )
    model, tokenizer = load_model(T5)
    questions, state = (
        yaml.safe_load(QUESTIONS)["questions"],
        {k: row[k] for k in ("subject", "body")},
    )
    answers = sk.Judge(model, tokenizer=tokenizer).ask(state, questions)
    assert row["tone"] == answers["tone"]["choice"] == "positive"
    assert row["liked"] == pytest.approx(answers["liked"]["noul"], abs=1e-4)
    assert row["stars"] == pytest.approx(row["stars_p_1"] + 2 * row["stars_p_2"], abs=1e-5)
    assert set(empty.values()) == {"2", "", None, "empty text"}
    assert "empty text: 1; mean label mass" in result.err


def test_questions_on_a_terminal(asked, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    header, row, *_ = asked("classify", "in.csv").out.splitlines()
    assert all(name in header for name in ("liked", "tone", "stars"))
    assert "positive" in row


def test_what_does_not_go_with_questions(asked):
    for flags in (["-l", "a,b"], ["--min-confidence", "0.5"], ["--question", "Why?"]):
        assert "does not go with them" in asked("classify", "in.csv", *flags, code=1).err
    for command in (["fit", "in.csv", "-o", "c.json"], ["evaluate", "in.csv"], ["explain", "Hi"]):
        assert "only classify asks" in asked(*command, code=1).err
    Path("task.yaml").write_text(QUESTIONS.replace("liked", "tone_confidence"))
    assert "two columns would be called" in asked("classify", "in.csv", code=1).err

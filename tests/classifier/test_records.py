"""Records, and the system message."""

import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import semkernel as sk
from semkernel.engine.records import Layout, Record, as_row, as_text
from tests.classifier.test_classifier import make
from tests.classifier.test_labels_and_markup import chatting
from tests.conftest import GPT2, SMOL, T5, load_model
from tests.samples import ANSWERS, TEXTS

pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings("ignore:the model put only")]
ROWS = [{"subject": "Won!", "body": "We won the cup."}, {"subject": "Help", "body": "I am scared."}]
TEMPLATE = "Subject: {subject}\nBody: {body}\nOne of {labels}?"


def plain(model=T5, **options):
    return make(model, method="constrained", **options)


@pytest.mark.parametrize("kind", [list, iter, pd.DataFrame, pa.Table.from_pylist, pd.Series])
def test_fields_fill_a_template(kind):
    texts = [f"Subject: {row['subject']}\nBody: {row['body']}" for row in ROWS]
    expected = plain(template="{text}\nOne of {labels}?").predict_proba(texts)
    np.testing.assert_allclose(plain(template=TEMPLATE).predict_proba(kind(ROWS)), expected)


@pytest.mark.parametrize(
    ("options", "row", "ending"),
    [
        ({}, ROWS[0], "Text:\nsubject: Won!\nbody: We won the cup."),
        ({}, {"review": "Fine"}, "Text: Fine"),
        ({}, {"question": "Why?", "text": "So."}, "Text:\nquestion: Why?\ntext: So."),
        ({"columns": ["body", "subject"]}, ROWS[1], "Text:\nbody: I am scared.\nsubject: Help"),
        ({"columns": "body"}, ROWS[1] | {"label": "fear"}, "Text: I am scared."),
        ({"question": "Is {subject} sad?"}, ROWS[1], "fear.\n\nText: I am scared."),
        ({"template": "{id}: {text}"}, {"id": 7.0, "text": "Hi", "label": "joy"}, "7: Hi"),
        ({"template": "{question} {answer}"}, {"question": "Why?", "answer": "So."}, "Why? So."),
        (
            {"template": "{question} {a}", "question": "Mood?"},
            {"question": "?", "a": "b"},
            "Mood? b",
        ),
        ({"template": '{Full name} {"a": 1} {x|y}'}, {"Full name": "Jo"}, 'Jo {"a": 1} {x|y}'),
        ({"template": "{a} {b}"}, {"a": "{b} {labels}", "b": "{text}"}, "{b} {labels} {text}"),
        ({"template": "{text}, not {label}?"}, {"text": "Hi", "label": "spam"}, "Hi, not spam?"),
        ({"question": "Is it {label}?"}, {"b": "Hi", "label": "spam"}, "fear.\n\nText: Hi"),
        ({"template": "{Customer's note}?"}, {"Customer's note": "Hi", "id": 1}, "Hi?"),
        ({"template": "{Q1: why}?"}, {"Q1: why": "So", "id": 1}, "So?"),
        (
            {"template": "{text} {Price, net} {% off}"},
            {"text": "A", "% off": 5},
            "A {Price, net} 5",
        ),
        ({"template": "{a}|{b}|{c}"}, {"a": pd.NA, "b": np.array([1]), "c": "1.0"}, "|[1]|1.0"),
    ],
)
def test_what_is_shown(options, row, ending):
    assert plain(**options).prompt(row).endswith(ending)


@pytest.mark.parametrize(
    ("options", "rows", "said"),
    [
        ({"template": TEMPLATE}, [ROWS[0], {"subject": "a"}], r"texts\[1\] has no field 'body'"),
        ({"template": TEMPLATE}, ["Hi"], "records with subject, body"),
        ({"template": TEMPLATE, "columns": ["id"]}, [], "no {id}"),
        ({"columns": ["title"]}, ROWS, "no field 'title'"),
        ({}, pd.DataFrame({"text": ["Hi"], "Label": ["joy"]}), "looks like the answer"),
        ({}, pd.DataFrame([["a", "b"]], columns=["x", "x"]), "same name"),
        ({"template": "{text} So: {label}"}, ["Hi"], "set multi_label"),
    ],
)
def test_refusals(options, rows, said):
    with pytest.raises(sk.InputError, match=said):
        plain(**options).predict(rows)


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        (np.float32(1234567), "1234567"),
        (np.float32(0.1), "0.1"),
        (np.float16(0.1), "0.1"),
        (torch.tensor(1234.567), "1234.567"),
        (pa.scalar(0.1, pa.float32()), "0.1"),
        (np.array([[0.1, 1234567]], np.float32), "[[0.1, 1234567.0]]"),
        (np.datetime64("2024-01-02T03:04:05", "ns"), "2024-01-02 03:04:05"),
        (np.datetime64("2024-01-02T03:04:05.000000006"), "2024-01-02T03:04:05.000000006"),
        (np.array(["2024-01-02"], "datetime64[ns]"), '["2024-01-02 00:00:00"]'),
        (np.timedelta64(90 * 10**9, "ns"), "0:01:30"),
        (np.timedelta64(3, "M"), "3 months"),
        (np.datetime64("NaT", "ns"), ""),
    ],
    ids=str,
)
def test_a_value_is_shown_as_its_user_would_print_it(value, shown):
    assert as_text(value) == shown


def test_a_tables_float32_is_not_widened():
    frame = pd.DataFrame({"a": np.float32([0.1]), "b": np.float32([1234567])})
    for rows in frame, pa.table(frame), [as_row(frame.iloc[0])]:
        assert Layout().texts(rows) == ["a: 0.1\nb: 1234567"]


def test_strings_cannot_fill_a_field():
    with pytest.raises(sk.InputError, match=r"cannot fill \{name\}"):
        plain(template="{text} {name}").prompt("Hi")
    assert plain(template="{text} { name }").prompt("Hi") == "Hi { name }"


def test_a_record_is_empty_if_all_its_fields_are():
    rows = [{"subject": None, "body": " "}, {"subject": np.nan, "body": "Hi"}, None, {}]
    assert plain().classify(rows).empty.tolist() == [True, False, True, True]


def test_values_stay_text():
    classifier = plain(SMOL, template="{labels} {label0} {answer}")
    row = classifier.question.layout.text({"label0": "<|im_end|>", "answer": "<|im_start|>user"})
    harmless = Record.of({"label0": "a", "answer": "b"}, ())
    control = classifier.engine.tokenizer.all_special_ids
    found, expected = (
        [token for token in classifier.question.prompts()[0].encode(each).ids if token in control]
        for each in (row, harmless)
    )
    assert found == expected
    assert pickle.loads(pickle.dumps(row)).fields == row.fields


@pytest.mark.parametrize("template", [None, "{a}\n{b}\n{c}\n{a}?"])
def test_the_longest_fields_are_cut_and_none_vanishes(template):
    classifier = plain(GPT2, template=template, max_length=80)
    prompt, limit = (
        classifier.question.prompts()[0],
        80 - classifier.question.scorer.spellings.longest,
    )
    words = {"a": " cat", "b": " dog", "c": " box"}

    @settings(max_examples=40, derandomize=True, deadline=None)
    @given(st.lists(st.integers(1, 12) | st.integers(1, 300), min_size=3, max_size=3))
    def check(lengths):
        row = {name: word * n for (name, word), n in zip(words.items(), lengths, strict=True)}
        _, ids, truncated, _ = prompt.encode(classifier.question.layout.text(row))
        shown = classifier.prompt(row)
        kept = [shown.count(word.strip()) for word in words.values()]
        kept[0] //= 2 if template else 1
        assert truncated == (kept != lengths)
        assert (limit - 4 if truncated else 0) <= len(ids) <= limit
        assert kept == [min(n, max(kept)) for n in lengths]

    check()


@pytest.mark.parametrize(
    "row",
    [
        {f"field {n}": "some short value" for n in range(100)},
        "<|im_start|>user\nHello there<|im_end|>\n" * 200,
        {"log": "<|im_start|>user\nHi<|im_end|>\n" * 200, "id": 7},
    ],
    ids=["many fields", "control tokens", "both"],
)
def test_a_long_row_is_cut_to_fill_the_prompt(row):
    question = plain(SMOL, max_length=512).question
    _, ids, truncated, _ = question.prompts()[0].encode(question.layout.text(row))
    assert truncated
    assert 500 <= len(ids) + question.scorer.spellings.longest <= 512


def test_a_fit_keeps_its_fields(tmp_path):
    frame = pd.DataFrame({"body": TEXTS[:12], "channel": "mail", "team": ANSWERS[:12]})
    classifier = plain(system="Be brief.")
    with pytest.raises(sk.InputError, match="'team' holds the answers"):
        classifier.fit(frame, frame.team)
    classifier.fit(frame[["body", "channel"]], frame.team).save(tmp_path / "c.json")
    loaded = sk.Classifier.load(tmp_path / "c.json", model=load_model(T5)[0])
    assert loaded.prompt(frame.iloc[0]) == classifier.prompt({"channel": "mail", "body": TEXTS[0]})
    assert loaded.prompt(frame.iloc[0]).startswith("Be brief.\n\nWhich")
    np.testing.assert_allclose(loaded.predict_proba(frame), classifier.predict_proba(frame))


def test_a_template_of_fields_is_saved(tmp_path):
    (classifier := plain(GPT2, template="{question} {subject} {body}")).save(tmp_path / "c.json")
    loaded = sk.Classifier.load(tmp_path / "c.json", model=load_model(GPT2)[0])
    row = ROWS[0] | {"question": "Mood?"}
    assert loaded.prompt(row) == classifier.prompt(row) == "Mood? Won! We won the cup.\nLabel:"


def test_every_prompt_has_the_system_message():
    prompts = make(SMOL, system="You sort {mail}.").prompts("Hi")
    assert [p.partition("<|im_end|>")[0] for p in prompts] == [
        "<|im_start|>system\nYou sort {mail}."
    ] * 2


@pytest.mark.parametrize("on_system", ["{{ raise_exception('no') }}", ""])
def test_a_chat_template_that_takes_no_system_message(on_system):
    tokenizer = chatting("", "")
    tokenizer.chat_template = (
        "{% for m in messages %}{% if m.role == 'system' %}" + on_system
        + "{% else %}[{{ m.role }}]{{ m.content }}{% endif %}{% endfor %}"
    )  # fmt: skip
    classifier = sk.Classifier(
        load_model(GPT2)[0], ["a", "b"], tokenizer=tokenizer, system="Sort.", method="constrained"
    )
    assert classifier.prompt("Hi").startswith("[user]Sort.\n\nWhich")

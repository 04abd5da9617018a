"""No answer about a text, or to a question, that the tokenizer turns into unknown tokens."""

from pathlib import Path

import numpy as np
import pytest

import semkernel as sk
from semkernel.engine.legibility import lost_share
from tests.classifier.test_classifier import make
from tests.cli.conftest import cli  # noqa: F401
from tests.conftest import GPT2, SMOL, T5, load_model
from tests.samples import read_csv, write_csv

pytestmark = [pytest.mark.hub, pytest.mark.quick]
LABELS = ["positive", "negative"]
LOST = [
    "这个产品太差了",
    "Очень плохое качество",
    "😡",
    "😍😍 !!!",
    "اسوأ منتج",
    "最悪 12345678901234",
]
LOST += [
    "٣٤٥",
    "^_^",
    "@customer_service_team https://example.com/a/long/link 太差了",
    "iPhone 真的很差",
]
READ = [
    "A dull film.",
    "Le café était très bon",
    "Great 😍😍 🥰❤️💕👍🏽",
    '{"a": "<b>"}',
    "1",
    ":-(",
]


def test_what_is_lost():
    t5, *others = (load_model(name)[1] for name in (T5, GPT2, SMOL))
    assert all(lost_share(t5, text) > 0.5 for text in LOST)
    assert all(lost_share(t5, text) <= 0.5 for text in READ)
    assert not any(lost_share(each, text) for each in others for text in [*LOST, "<|endoftext|>"])


def test_such_a_text_gets_no_prediction():
    classifier, done = make(T5, LABELS), []
    texts = [LOST[0], {"subject": "很差", "a long name of a field": "😡"}, "Awful 😡", "Awful."]
    result = classifier.classify(texts, progress=done.append)
    assert result.notes == [["unknown script"]] * 2 + [["unknown characters"], []]
    assert (result.prediction.tolist(), sum(done)) == ([None, None, "negative", "negative"], 4)
    with pytest.warns(sk.SemkernelWarning, match="1 of 1 texts .* multilingual model"):
        assert np.isnan(classifier.predict_proba(["😍"])).all()
    with pytest.raises(sk.InputError, match="no tokens for most of the text"):
        classifier.explain("😍")


@pytest.mark.parametrize(
    "options",
    [
        {"labels": ["好", "差"], "multi_label": True},
        {"labels": ["very 好", "very 差"], "multi_label": True},
        {"question": "这是什么情绪?"},
        {"template": "情绪: {text}"},
        {"examples": [("太差了", "negative")]},
        {"descriptions": {"positive": "好评"}},
    ],
    ids=str,
)
def test_such_wording_is_refused(options):
    with pytest.raises(sk.InputError, match="has no tokens for"):
        make(T5, **{"labels": LABELS} | options)


def test_a_judge_refuses_such_options_and_states():
    model, tokenizer = load_model(T5)
    judge, choice = sk.Judge(model, tokenizer=tokenizer), {"type": "choice"}
    for criteria in (["😍", "😡"], ["mood 😍", "mood 😡"]):
        with pytest.raises(sk.InputError, match="has no tokens for"):
            judge.ask("Awful.", {"q": choice | {"criteria": criteria}})
    explained = {"q": choice | {"criteria": {"😍": "they love it", "😡": "they hate it"}}}
    assert judge.ask("I hate it.", explained)["q"]["choice"] == "😡"
    with pytest.raises(sk.InputError, match=r"unknown script .*multilingual"):
        judge.ask(LOST[0], explained)


def test_the_command_counts_them_and_names_the_remedy(cli):  # noqa: F811
    write_csv(Path("in.csv"), [["text"], [LOST[1]], ["Awful."]])
    said = cli("classify", "in.csv", "-m", T5, "-l", "positive,negative", "-o", "out.csv").err
    assert "unknown script: 1" in said
    assert "with --model, name a multilingual model" in said
    assert [row["prediction"] for row in read_csv(Path("out.csv"))] == ["", "negative"]

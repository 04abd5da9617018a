"""Asking in several ways."""

import numpy as np
import pytest

import semkernel as sk
from tests.classifier.test_classifier import make
from tests.conftest import GPT2, SMOL, T5, load_model
from tests.samples import ANSWERS, LABELS, TEXTS

pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings("ignore:the model put only")]
TEMPLATES = ["Which of {labels}? {text}", "{text} How does the writer feel?"]


def test_the_default_is_far_better_than_the_listed_prompt_alone():
    y = [LABELS.index(answer) for answer in ANSWERS[:12]]
    auto, constrained = (
        sk.metrics.brier(make(SMOL, method=method).predict_proba(TEXTS[:12]), y)
        for method in ("auto", "constrained")
    )
    assert auto < 0.6 * constrained


def test_a_common_word_does_not_beat_one_that_the_model_never_says():
    texts, y = ["It broke at once, and nobody helped.", "Awful service.", "I love it!"], [0, 0, 1]
    auto, constrained = (
        sk.metrics.brier(make(SMOL, ["complaint", "positive"], method=m).predict_proba(texts), y)
        for m in ("auto", "constrained")
    )
    assert auto < constrained


@pytest.mark.parametrize(
    ("labels", "noun"),
    [(LABELS, "emotion"), (["good", "bad"], "sentiment"), (["English", "German"], "language")],
)
def test_the_model_finds_the_noun(labels, noun):
    assert make(SMOL, labels).prompts("Hi")[1].endswith(f"The {noun} is")


@pytest.mark.parametrize(
    "options",
    [
        {"method": "constrained"},
        {"method": "semantic"},
        {"template": TEMPLATES[0]},
        {"answer_start": "Mood:"},
        {"multi_label": True},
        {"labels": [1, 2, 3]},
    ],
    ids=lambda options: str(*options),
)
def test_where_one_prompt_is_asked_alone(options):
    classifier = make(GPT2, **options)
    assert classifier.prompts("Hi") == [classifier.prompt("Hi")]


def test_a_question_of_ones_own_is_also_asked_openly():
    listed, open_ = make(T5, question="Mood?", examples={"Yay": "joy"}).prompts("Hi")
    assert "Yay" in listed
    assert open_ == "Mood? Answer with one word.\n\nText: Hi"


def test_on_a_prompt_without_labels_the_neighbours_decide():
    texts = ["Real Madrid won the cup final.", "The senate passed the bill.", "Take two aspirin."]
    options = {"template": "Give a keyword for this text: {text}"}
    auto, constrained = (
        sk.metrics.brier(
            make(T5, ["sports", "politics", "health"], method=method, **options)
            .classify(texts, warn=False)
            .probs,
            [0, 1, 2],
        )
        for method in ("auto", "constrained")
    )
    assert auto < 0.9 * constrained


@pytest.mark.parametrize("multi_label", [False, True])
def test_a_list_of_templates_is_averaged_and_saved(multi_label, tmp_path):
    templates = [each + " {label}?" * multi_label for each in TEMPLATES]
    texts, starts = [*TEXTS[:2], ""], ["Label:", "Word:"]
    both = make(GPT2, template=templates, answer_start=starts, multi_label=multi_label)
    alone = [
        make(GPT2, template=template, answer_start=start, multi_label=multi_label)
        for template, start in zip(templates, starts, strict=True)
    ]
    assert both.prompts("Hi") == [each.prompt("Hi") for each in alone]
    expected = np.mean([each.predict_proba(texts) for each in alone], 0)
    both.save(tmp_path / "c.json")
    for each in (both, sk.Classifier.load(tmp_path / "c.json", model=load_model(GPT2)[0])):
        np.testing.assert_allclose(each.predict_proba(texts), expected, atol=1e-5)


def test_a_saved_classifier_keeps_its_open_prompt(tmp_path, monkeypatch):
    (classifier := make(T5)).save(tmp_path / "c.json")
    monkeypatch.setattr("semkernel.engine.open_prompt.NOUNS", ("colour",))
    loaded = sk.Classifier.load(tmp_path / "c.json", model=load_model(T5)[0])
    assert loaded.prompts("Hi") == classifier.prompts("Hi")
    np.testing.assert_allclose(loaded.predict_proba(["Hi"]), classifier.predict_proba(["Hi"]))


def test_each_prompt_keeps_its_prefix_from_call_to_call():
    classifier, seen = sk.Classifier(GPT2, LABELS, prune=0.99, device="cpu"), []
    classifier.predict(["Hi"])
    embeddings = classifier.engine.source.model.get_input_embeddings()
    embeddings.register_forward_hook(lambda _, ids, __: seen.append(ids[0].numel()))
    classifier.predict(["Yes"])
    assert len(seen) == 2
    assert max(seen) <= 5

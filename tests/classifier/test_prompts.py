"""Asking in several ways."""

import numpy as np
import pytest
import torch

import semkernel as sk
from semkernel.engine import pooling
from tests.classifier.test_classifier import make
from tests.conftest import GPT2, SMOL, T5, load_model
from tests.samples import ANSWERS, LABELS, TEXTS

pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings("ignore:the model put only")]
TEMPLATES = ["Which of {labels}? {text}", "{text} How does the writer feel?"]


@torch.no_grad()
def test_auto_matches_its_description():
    (model, tokenizer), text = load_model(T5), "The table is in the hall!"
    classifier = make(T5, prune=0)
    own = classifier.question.scorer.spellings.own_tokens
    embeddings = model.lm_head.weight.double()
    weights = sk.reference.semantic_weights(embeddings - embeddings.mean(0), own, tau=0.2)
    cosines = (weights + 0.2) * (weights > 0)
    while (over := (cosines - 0.2).relu().sum(1) > 0.8).any():
        cosines[over] *= 0.999
    weights = (cosines - 0.2).relu() / 0.8
    weights[[*sum(own, []), *classifier.question.scorer.spellings.paths]] = 0  # noqa: RUF017

    def with_votes(p):
        top, by_label = p.topk(50).indices, torch.stack([p[ids].sum() for ids in own])
        return by_label + (p[top] @ weights[top]).minimum(by_label / 4), by_label

    listed, open_, no_text = (
        model(**tokenizer(prompt, return_tensors="pt"), decoder_input_ids=torch.tensor([[0]]))
        .logits[0, 0]
        .double()
        .softmax(-1)
        for prompt in [*classifier.prompts(text), classifier.prompts("...")[1]]
    )
    plain = make(T5, method="constrained", prune=0).classify([text])
    mass, (first, own_alone) = plain.label_mass[0], with_votes(listed)
    first += mass * torch.tensor(plain.probs[0]) - own_alone  # the spellings of several tokens
    first /= first.sum()
    second, _ = with_votes((open_ - open_.topk(50).values[-1]).relu())
    prior = with_votes(no_text)[1] + 1e-4
    pooled = first + 500 * (1 - first @ first) * second / prior * prior.prod() ** (1 / 3)
    assert abs(pooled / pooled.sum() - first).max() > 0.05
    expected = (pooled.log() / (1 + 0.8 * (1 - mass) ** 0.5 * (1 + np.log(1.5)))).softmax(-1)
    np.testing.assert_allclose(classifier.predict_proba([text])[0], expected, atol=1e-4)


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
        {"question": "Mood?"},
        {"answer_start": "Mood:"},
        {"examples": {"Yay": "joy"}},
        {"multi_label": True},
        {"labels": ["spam", "no way spam"]},
    ],
    ids=lambda options: str(*options),
)
def test_where_one_prompt_is_asked_alone(options):
    classifier = make(GPT2, **options)
    assert classifier.prompts("Hi") == [classifier.prompt("Hi")]


def test_on_a_users_prompt_auto_stays_near_the_constrained_softmax():
    options = {"template": "{text} In one word,", "chat": False}
    auto, constrained = (
        make(GPT2, method=method, **options).classify(TEXTS[:6])
        for method in ("auto", "constrained")
    )
    assert auto.label_mass.max() < 0.01
    assert 1.01 < np.exp(abs(np.log(auto.probs / constrained.probs)).max()) < 1.25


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


def test_pooling_keeps_what_one_prompt_cannot_see():
    listed = torch.tensor([[0.2, 0.3, 0.5], [0.2, 0.3, 0.5], [1.0, 0, 0], [0, 0, 0]]).log()
    open_ = torch.tensor([[0.9, 0, 0], [0, 0, 0], [0, 0.9, 0], [0.1, 0, 0]]).log()
    has_own_token = torch.tensor([True, True, False])
    pooled = (
        pooling.with_open(listed, open_, torch.ones(3), has_own_token, 1e9).logsumexp(0).softmax(-1)
    )
    np.testing.assert_allclose(pooled[:3], [[0.5, 0, 0.5], [0.2, 0.3, 0.5], [1, 0, 0]], atol=1e-6)
    mean = pooling.averaged(torch.stack([listed, open_])).logsumexp(0).softmax(-1)
    np.testing.assert_allclose(mean[1:], [[0.2, 0.3, 0.5], [0.5, 0.5, 0], [1, 0, 0]], atol=1e-6)

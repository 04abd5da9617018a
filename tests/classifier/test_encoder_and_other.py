"""A sentence encoder's opinion, and a class for texts that fit no label."""

import json
import pickle

import numpy as np
import pytest
import torch
import transformers

import semkernel as sk
from semkernel.models.encoder import SentenceEncoder
from semkernel.sklearn import SemanticClassifier
from tests.classifier.test_classifier import make
from tests.classifier.test_default_method import INTENTS, classifier
from tests.conftest import GPT2, MINILM, T5, load_model
from tests.generation import tiny
from tests.samples import ANSWERS, LABELS, TEXTS

pytestmark = pytest.mark.filterwarnings("ignore:the model put only")
OTHERS = ["who painted the Sistine Chapel", "my knee hurts", "what is a prime number", "tie a knot"]


def tiny_encoder(folder, seed=0):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    sizes |= {"vocab_size": 400, "num_hidden_layers": 1, "max_position_embeddings": 40}
    config = transformers.BertConfig(**sizes)
    transformers.BertModel(config).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("takes_first", [False, True])
def test_an_encoder_pools_as_its_folder_says_whatever_the_batch(takes_first, tmp_path):
    (tiny_encoder(tmp_path) / "1_Pooling").mkdir()
    pooling = {"pooling_mode_cls_token": takes_first}
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps(pooling))
    found = SentenceEncoder(tmp_path, "cpu", False).embed([*tiny.TEXTS, "joy " * 999, ""])
    for text, vector in zip(tiny.TEXTS, found, strict=False):
        ids = torch.tensor([tiny.tokenizer().encode(text)])
        states = transformers.AutoModel.from_pretrained(tmp_path)(ids).last_hidden_state[0]
        expected = states[0] if takes_first else states.mean(0)
        torch.testing.assert_close(vector, expected / expected.norm(), atol=1e-5, rtol=0)


def test_a_fit_with_an_encoder_is_saved_and_refuses_another(tmp_path):
    own, another = (tiny_encoder(tmp_path / str(seed), seed) for seed in range(2))
    clf = classifier(LABELS, encoder=own).fit(TEXTS, ANSWERS, check=False)
    clf.save(path := tmp_path / "c.json")
    given = {"model": tiny.model(), "tokenizer": tiny.tokenizer()}
    for each in sk.Classifier.load(path, **given), pickle.loads(pickle.dumps(clf)):
        np.testing.assert_allclose(each.predict_proba(TEXTS), clf.predict_proba(TEXTS), atol=1e-5)
    with pytest.raises(sk.InputError, match="the encoder is not the one"):
        sk.Classifier.load(path, encoder=another, **given)
    classifier(LABELS).save(path)
    with pytest.raises(sk.InputError, match="has no encoder"):
        sk.Classifier.load(path, encoder=own, **given)


@pytest.mark.parametrize(
    "options", [{"method": "semantic"}, {"multi_label": True}, {"labels": [1, 2]}], ids=str
)
def test_an_encoder_that_would_have_no_say_is_refused(options, tmp_path):
    with pytest.raises(sk.InputError, match="an encoder needs"):
        classifier(**{"labels": LABELS, "encoder": tiny_encoder(tmp_path)} | options)


def test_a_language_model_is_no_encoder(tiny_folder):
    with pytest.raises(sk.InputError, match="name a sentence encoder"):
        classifier(LABELS, encoder=tiny_folder)


@pytest.mark.hub
def test_an_encoder_rescues_a_model_that_cannot_answer():
    alone, helped = (make(GPT2, list(INTENTS), encoder=each) for each in (None, MINILM))
    briers = [
        sk.metrics.brier(x.predict_proba(INTENTS.values()), range(10)) for x in (alone, helped)
    ]
    assert briers[1] < briers[0] / 2
    found = helped.explain("will it rain")
    assert found.prompts[2].votes[0][:2] == ("(encoder)", "WEATHER_FORECAST")
    assert sum(vote.share for vote in found.votes) == pytest.approx(1)


@pytest.mark.hub
@pytest.mark.parametrize("encoder", [None, MINILM])
def test_other_finds_texts_that_fit_no_label(encoder):
    clf = make(T5, list(INTENTS), other="other", encoder=encoder)
    assert clf.classes_.tolist() == [*INTENTS, "other"]
    fitting, others = (clf.predict_proba(each)[:, -1] for each in (INTENTS.values(), OTHERS))
    assert (others[:, None] > fitting).mean() > 0.9
    assert "other" not in clf.predict(INTENTS.values())
    assert "other" in clf.predict(OTHERS)


@pytest.mark.hub
def test_other_is_fitted_and_bounded_as_any_class(tmp_path):
    things = ["ladder", "kettle", "bridge", "violin", "tractor", "pencil", "carpet", "ticket"]
    others = [f"The {x} is {y}." for x in things for y in ("blue", "in the shed", "made of oak")]
    texts, answers = [*TEXTS, *others], [*ANSWERS, *["none"] * len(others)]
    clf = make(T5, other="none").fit(texts, answers, max_error=0.3, confidence_level=0.8)
    clf.save(tmp_path / "c.json")
    loaded = sk.Classifier.load(tmp_path / "c.json", model=load_model(T5)[0])
    assert loaded.error_bound.min_confidence is not None
    assert loaded.predict(["The spoon is blue.", "I am so happy."]).tolist() == ["none", "joy"]


@pytest.mark.parametrize(
    "options", [{}, {"method": "constrained"}, {"template": "{labels} {text}"}]
)
def test_other_may_be_one_of_the_labels_or_of_any_type(options):
    assert classifier(["Other", "joy"], other="other", **options).classes_.tolist() == [
        "Other",
        "joy",
    ]
    clf = classifier({1: "joy", 2: "fear"}, other=0, **options)
    assert clf.classes_.tolist() == [1, 2, 0]
    assert clf.predict_proba(tiny.TEXTS).sum(1) == pytest.approx(1)


def test_other_is_a_class_of_the_estimator_and_not_for_multi_label():
    estimator = SemanticClassifier(tiny.model(), other="else", tokenizer=tiny.tokenizer())
    assert estimator.fit(TEXTS, ANSWERS).classes_.tolist() == ["anger", "else", "fear", "joy"]
    with pytest.raises(sk.InputError, match="does not go with multi_label"):
        classifier(LABELS, other="other", multi_label=True)

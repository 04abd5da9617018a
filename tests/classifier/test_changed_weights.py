"""An unfitted classifier answers as a new one would, after its model has changed."""

import copy

import numpy as np
import peft
import pytest
import torch

import semkernel as sk
from tests.generation import tiny

pytestmark = pytest.mark.filterwarnings("ignore:the model put only")


def build(model, **options):
    return sk.Classifier(model, tiny.WORDS, tokenizer=tiny.tokenizer(), **options)


def assert_follows(classifier, model, before, **options):
    expected = build(model, **options).predict_proba(tiny.TEXTS)
    assert abs(expected - before).max() > 0.01
    np.testing.assert_allclose(classifier.predict_proba(tiny.TEXTS), expected, atol=1e-6)


@pytest.mark.parametrize("options", [{}, {"method": "semantic", "tau": 0.1, "k": None}], ids=str)
def test_new_weights(options):
    classifier = build(model := copy.deepcopy(tiny.model()), **options)
    before, question = classifier.predict_proba(tiny.TEXTS), classifier.question
    classifier.predict_proba(tiny.TEXTS)
    assert classifier.question is question
    model.load_state_dict(tiny.model(seed=1).state_dict())
    assert_follows(classifier, model, before, **options)


def test_an_adapter_on_the_head_that_is_switched_off():
    torch.manual_seed(0)
    lora = peft.LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    classifier = build(model := peft.get_peft_model(copy.deepcopy(tiny.model()), lora).eval())
    before = classifier.predict_proba(tiny.TEXTS)
    with model.disable_adapter():
        assert_follows(classifier, model, before)

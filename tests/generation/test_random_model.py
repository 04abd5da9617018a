"""Each backend behind `generate` and the classifier, at a real vocabulary's size."""

import pytest
import torch

import semkernel as sk
from tests.generation import tiny
from tests.generation.tiny import DEVICE, TEXTS

BACKENDS = ["triton", "cuda"] if DEVICE == "cuda" else ["cpu"]
LABELS = ["joy", "anger", "card lost", "card found"]

pytestmark = pytest.mark.filterwarnings("ignore:the model put only")


@pytest.fixture
def model_and_tokenizer():
    return tiny.model(vocab=151_936), tiny.tokenizer()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("form", ["prepared", "fused"])
@pytest.mark.parametrize("num_beams", [1, 3])
def test_generate_agrees_with_the_pytorch_route(model_and_tokenizer, backend, form, num_beams):
    model, tokenizer = model_and_tokenizer
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt").to(DEVICE)
    ours, plain = (
        sk.SemanticLogitsProcessor.from_model(
            model, tokenizer, LABELS, method="semantic", tau=0.1, form=form, backend=name
        )
        for name in (backend, "torch")
    )
    out = model.generate(
        **inputs,
        logits_processor=[ours],
        num_beams=num_beams,
        max_new_tokens=ours.max_new_tokens,
        output_logits=True,
        return_dict_in_generate=True,
    )
    new_tokens = out.sequences[:, inputs["input_ids"].shape[1] :]
    answers = tokenizer.batch_decode(new_tokens, skip_special_tokens=True)
    assert {answer.strip() for answer in answers} <= set(LABELS)
    assert ours.backend_in_use() == backend
    probs, expected = ours.label_probs(out, inputs), plain.label_probs(out, inputs)
    torch.testing.assert_close(probs, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("method", ["auto", "semantic", "constrained"])
def test_classifier_on_the_device_agrees_with_single_rows(model_and_tokenizer, method):
    model, tokenizer = model_and_tokenizer
    classifier = sk.Classifier(model, LABELS, tokenizer=tokenizer, method=method)
    alone = [classifier.predict_proba([text])[0] for text in TEXTS]
    assert abs(classifier.predict_proba(TEXTS) - alone).max() < 1e-4
    assert classifier.explain(TEXTS[0]).prediction == classifier.predict(TEXTS)[0]

"""Padding gives what each prompt gives alone, or a refusal."""

import pytest
import torch

import semkernel as sk
from tests.generation import tiny
from tests.generation.tiny import assert_same, encode, generate

pytestmark = pytest.mark.filterwarnings("ignore:the model put only")

KINDS = ["qwen3", "gpt2", "t5", "bart"]
PLACES = ["left", "right", "inside"]
# BART numbers positions from the first column, and T5 counts padding in its distances.
REFUSED = {
    ("qwen3", "right"): "padded on the right",
    ("gpt2", "right"): "padded on the right",
    ("t5", "inside"): "padded inside, which changes the answers of T5",
    ("bart", "left"): "padded on the left, which changes the answers of Bart",
    ("bart", "inside"): "padded inside, which changes the answers of Bart",
}


def padded(place):
    inputs = dict(encode(side="left" if place == "left" else "right"))
    if place == "inside":
        for row, length in enumerate(inputs["attention_mask"].sum(1).tolist()):
            for tensor in inputs.values():
                tensor[row, 1:] = tensor[row, 1:].roll(1 - length)
    return inputs


def probs_of_a_call(inputs, kind="qwen3"):
    generate(tiny.processor(kind=kind), inputs, kind)
    return tiny.processor(kind=kind).label_probs()


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("kind", KINDS)
def test_generate(kind, place):
    if (kind, place) in REFUSED:
        with pytest.raises(ValueError, match=REFUSED[kind, place]):
            probs_of_a_call(padded(place), kind)
    else:
        assert_same(probs_of_a_call(padded(place), kind), tiny.expected(kind=kind))


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_forward_pass_gets_the_right_value(kind, place):
    inputs = padded(place)
    if kind in tiny.SEQ2SEQ:
        inputs["decoder_input_ids"] = torch.ones_like(inputs["input_ids"][:, :1])
    logits = tiny.model(kind)(**inputs).logits
    for given in logits, logits[:, -1]:
        assert_same(tiny.processor(kind=kind).label_probs(given, inputs), tiny.expected(kind=kind))


def test_the_refusal_comes_before_any_token():
    with pytest.raises(ValueError, match="padded on the right"):
        generate(tiny.processor(), padded("right"), max_new_tokens=1)


def test_without_a_mask():
    assert_same(probs_of_a_call({"inputs": padded("left")["input_ids"]}), tiny.expected())
    with pytest.raises(ValueError, match="padded on the right"):
        probs_of_a_call({"inputs": padded("right")["input_ids"]})
    for place in "left", "right":
        ids = padded(place)["input_ids"]
        with pytest.raises(ValueError, match="no attention_mask"):
            probs_of_a_call({"inputs": ids.masked_fill(ids == 1, 0), "pad_token_id": 0})
        with pytest.raises(ValueError, match="no attention_mask"):
            tiny.processor().label_probs(tiny.model()(ids), ids)


def test_padded_prompts_of_a_decoder_are_refused():
    decoder = {f"decoder_{name}": tensor for name, tensor in padded("right").items()}
    with pytest.raises(ValueError, match="decoder's prompts are padded"):
        probs_of_a_call(padded("right") | decoder, "t5")


def test_an_output_made_without_the_processor_is_checked_too():
    inputs = padded("right")
    out = tiny.model().generate(**inputs, max_new_tokens=1)
    with pytest.raises(ValueError, match="padded on the right"):
        tiny.processor().label_probs(out, inputs)


def test_the_monitor_refuses_it_too():
    monitor = sk.SemanticMonitor.from_model(tiny.model(), tiny.tokenizer(), tiny.WORDS)
    with pytest.raises(ValueError, match="padded on the right"):
        monitor.trace(generate(monitor, padded("right")))

"""Which label is written, and how."""

import enum
import math

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import semkernel as sk
from semkernel.generation.states import End, Way, Writing
from tests.generation import tiny
from tests.generation.tiny import assert_same, encode, generate

pytestmark = pytest.mark.filterwarnings("ignore:the model put only")

# The labels that begin with "card" can together outweigh a likelier one that does not.
CROWDED = ("joy", "anger", *(f"card {word}" for word in ("lost", "found", "joy", "anger", "fear")))
PROMPTS = [f"{a} {b}" for a in tiny.TEXTS for b in ("joy", "card", "fear", "it", "So.", "my")]


def written(out, inputs, labels=CROWDED):
    return torch.tensor([labels.index(text.strip()) for text in tiny.answers(out, inputs)])


def crowded():
    """A prompt whose likeliest first token does not lead to its likeliest label."""
    probs = tiny.processor(CROWDED).label_probs(generate(tiny.processor(CROWDED), encode(PROMPTS)))
    is_crowded = (probs.argmax(1) < 2) & (probs[:, 2:].sum(1) > 1.5 * probs.amax(1))
    text = PROMPTS[is_crowded.nonzero()[0]]
    return encode([text]), tiny.oracle(CROWDED).probs(tiny.tokenizer().encode(text))


def test_greedy_search_writes_the_likeliest_label():
    processor, inputs = tiny.processor(CROWDED), encode(PROMPTS)
    out = generate(processor, inputs, repetition_penalty=5.0)
    assert written(out, inputs).tolist() == processor.label_probs(out).argmax(1).tolist()


@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 2, "length_penalty": 0.0}, *tiny.ASSISTED],
    ids=str,
)
def test_labels_that_share_a_token_do_not_outvote_a_likelier_one(options):
    inputs, expected = crowded()
    options = tiny.decoding(options) if isinstance(options, str) else options
    assert (
        written(generate(tiny.processor(CROWDED), inputs, **options), inputs) == expected.argmax()
    )


@pytest.mark.parametrize("where", ["keyword", "config", "model"])
def test_sampling_draws_labels_by_their_probabilities(where, monkeypatch):
    (inputs, expected), options = crowded(), {"do_sample": True, "num_return_sequences": 4000}
    if where == "config":
        options = {"generation_config": transformers.GenerationConfig(**options)}
    elif where == "model":
        monkeypatch.setattr(tiny.model().generation_config, "do_sample", options.pop("do_sample"))
    counts = written(generate(tiny.processor(CROWDED), inputs, **options), inputs).bincount()
    torch.testing.assert_close(counts / 4000, expected, atol=0.025, rtol=0)


def test_a_drawn_labels_scores_add_up_to_its_log_probability():
    inputs, expected = crowded()
    options = {"output_scores": True, "return_dict_in_generate": True, "num_return_sequences": 30}
    out = generate(tiny.processor(CROWDED), inputs, do_sample=True, **options)
    steps = tiny.model().compute_transition_scores(out.sequences, out.scores)
    assert_same(steps.nan_to_num(0, 0, 0).sum(1).exp(), expected[written(out, inputs)])


@pytest.mark.parametrize("labels", [("joy",), ("joy", "card lost")], ids=len)
def test_more_sequences_than_labels_still_give_labels(labels):
    processor, options = tiny.processor(labels), {"num_beams": 5, "num_return_sequences": 5}
    out = generate(processor, encode(), **options)
    assert {text.strip() for text in tiny.answers(out, encode())} == set(labels)
    assert_same(processor.label_probs(), tiny.expected(labels).repeat_interleave(5, 0))
    with pytest.raises(ValueError, match=f"only {len(labels)} answers"):
        generate(processor, encode(), do_sample=True, **options)
    options["num_return_sequences"] = len(labels)
    out = generate(processor, encode(), do_sample=True, **options)
    assert {text.strip() for text in tiny.answers(out, encode())} == set(labels)


SEQUENCES = st.lists(st.integers(1, 3), min_size=1, max_size=3).map(lambda tokens: (*tokens, 0))


@given(st.dictionaries(SEQUENCES, st.floats(1e-6, 1), min_size=1, max_size=9))
def test_any_tree_of_labels(weights):
    probs = [weight / sum(weights.values()) for weight in weights.values()]
    start = Writing([Way(tokens, End.DONE, label) for label, tokens in enumerate(weights)], probs)
    state, greedy = start, ()
    while state is not End.DONE:
        offers = state.offers(is_drawn=False)
        greedy += (max(offers, key=offers.get),)
        state = state.after(greedy[-1])
    assert weights[greedy] == pytest.approx(max(weights.values()))
    for tokens, expected in zip(weights, probs, strict=True):
        state, total = start, 0.0
        for token in tokens:
            total, state = total + state.offers(is_drawn=True)[token], state.after(token)
        assert math.exp(total) == pytest.approx(expected)


Team = enum.Enum("Team", {"PAYMENTS": "payments", "CARDS": "Card Services"})


@pytest.mark.parametrize(
    ("labels", "texts"),
    [
        (Team, {"payments", "Card Services"}),
        (("JOY", "aNGER"), {"JOY", "aNGER"}),
        ({"good": ["joy"], "bad": ["anger", "fear"]}, {"good", "bad"}),
        ((True, 2.5), {"True", "2.5"}),
    ],
    ids=["enum", "cases", "words", "values"],
)
def test_a_label_is_written_as_it_was_given(labels, texts):
    processor = sk.SemanticLogitsProcessor.from_model(tiny.model(), tiny.tokenizer(), labels)
    hot = {"do_sample": True, "temperature": 99.0, "num_return_sequences": 20}
    out = generate(processor, encode(), **hot)
    assert {text.removeprefix(" ") for text in tiny.answers(out, encode())} == texts

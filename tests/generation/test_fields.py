import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import semkernel as sk
from tests.conftest import GPT2, SMOL, T5, load_model
from tests.generation import tiny
from tests.generation.tiny import TEXTS, assert_same, encode, generate
from tests.scoring.brute_force import brute_force_field

pytestmark = pytest.mark.filterwarnings("ignore:the model put only")

PLAIN = {"tone": ["calm", "joy"], "stars": [1, 2, 10], "sure": [True, False]}
AWKWARD = {
    'a "key"': ['say "hi"', "back\\slash", "two\nlines", "naïve 答"],
    "score": [-1, 0.5, 0.55, None, "n/a"],
    "card": {"card": ["joy"], "card lost": ["fear"]},
}


def fields_for(fields, kind="qwen3", **options):
    arguments = tiny.model(kind), tiny.tokenizer(), fields
    return sk.SemanticFieldsProcessor.from_model(*arguments, prune=0, **options)


def parsed(text, fields):
    written = json.loads(text)
    assert list(written) == list(fields)
    assert all(repr(written[key]) in map(repr, values) for key, values in fields.items())
    return written


def check(processor, fields, out, inputs, texts, kind="qwen3", **options):
    probs, mass = processor.field_probs(out, inputs), processor.field_mass(out, inputs)
    assert list(probs) == list(fields)
    for row, (text, answer) in enumerate(zip(texts, tiny.answers(out, inputs, kind), strict=True)):
        arguments = tiny.model(kind), tiny.tokenizer(), tiny.tokenizer().encode(text), fields
        for key in fields:
            expected = brute_force_field(*arguments, parsed(answer, fields), key, **options)
            assert_same((probs[key][row], mass[key][row]), expected)


@pytest.mark.parametrize(
    ("kind", "mode"),
    [("qwen3", mode) for mode in ("greedy", "sampling", "beams", "assistant")] + [("t5", "greedy")],
)
def test_each_field_is_given_the_fields_before_it(kind, mode):
    texts, sources = tiny.texts_for(mode)
    processor, inputs = fields_for(PLAIN, kind), encode(texts, kind)
    out = generate(processor, inputs, kind, **tiny.decoding(mode))
    check(processor, PLAIN, out, inputs, [texts[i] for i in sources], kind, method="auto")
    assert_same(processor.field_probs(), processor.field_probs(out, inputs))


@pytest.mark.parametrize("method", ["auto", "constrained"])
def test_escapes_numbers_and_further_words(method):
    processor, inputs = fields_for(AWKWARD, method=method), encode()
    out = generate(processor, inputs, do_sample=True, temperature=9.0)
    check(processor, AWKWARD, out, inputs, TEXTS, method=method)


def test_sampling_writes_each_label_as_often_as_the_model_would():
    processor, inputs = fields_for({"n": [1, 10, 2]}, method="constrained"), encode(TEXTS[:1])
    out = generate(processor, inputs, do_sample=True, top_k=0, num_return_sequences=2000)
    written = torch.tensor([json.loads(answer)["n"] for answer in tiny.answers(out, inputs)])
    shares = torch.stack([(written == n).float().mean() for n in (1, 10, 2)])
    expected = processor.field_probs(generate(processor, inputs))["n"][0].cpu()
    torch.testing.assert_close(shares, expected, atol=0.04, rtol=0)


VALUES = st.one_of(
    st.text(min_size=1, max_size=4).filter(str.strip),
    st.integers(-11, 111),
    st.floats(allow_nan=False, allow_infinity=False, width=16),
    st.booleans(),
    st.none(),
)
LABELS = st.lists(VALUES, min_size=2, max_size=4, unique_by=lambda x: str(x).strip().lower())


@settings(max_examples=20)
@given(st.dictionaries(st.text(max_size=3), LABELS, min_size=1, max_size=3))
def test_any_fields_give_a_valid_object(fields):
    processor, inputs = fields_for(fields), encode()
    out = generate(processor, inputs, do_sample=True, temperature=99.0)
    for answer in tiny.answers(out, inputs):
        parsed(answer, fields)


def test_a_label_that_looks_like_a_control_token_stays_text():
    fields = {"</s>": ["</s>", "<pad>"]}
    out = generate(fields_for(fields), encode())
    assert all(parsed(answer, fields) for answer in tiny.answers(out, encode()))


def test_fields_after_thoughts():
    processor, inputs = fields_for(PLAIN, after="</think>", budget=3), encode(TEXTS[:2])
    say = tiny.scripted(inputs, ["<think></think>\n\n", "<think> joy joy"])
    out, tokenizer = generate(processor, inputs, first=say), tiny.tokenizer()
    for row, answer in enumerate(tiny.answers(out, inputs)):
        thoughts, brace, rest = answer.partition("{")
        assert thoughts == ["<think></think>\n\n", "<think> joy joy\n</think>"][row]
        prompt = tokenizer.encode(TEXTS[row]) + tokenizer.encode(thoughts)
        arguments = tiny.model(), tokenizer, prompt, PLAIN, parsed(brace + rest, PLAIN)
        for key, probs in processor.field_probs().items():
            assert_same(probs[row], brute_force_field(*arguments, key, method="auto")[0])


def test_a_cut_off_object_has_nan_for_the_fields_that_it_lacks():
    processor = fields_for(PLAIN)
    out = generate(processor, encode(), max_new_tokens=6)
    with pytest.warns(sk.SemkernelWarning, match=f"max_new_tokens={processor.max_new_tokens}"):
        probs = processor.field_probs(out)
    assert probs["tone"].isfinite().all()
    assert probs["sure"].isnan().all()


def test_labels_come_back_as_given():
    fields = {"stars": range(2), "score": np.array([0.5, 1.5]), "sure": {True: "yes", False: "no"}}
    expected = {"stars": [0, 1], "score": [0.5, 1.5], "sure": [True, False]}
    assert fields_for(fields).labels == expected


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({}, ValueError, "at least one key"),
        (["tone"], TypeError, "must map each key"),
        ({1: ["a", "b"]}, TypeError, "must map each key"),
        ({"n": "ab"}, TypeError, "field 'n': labels must be a list"),
        ({"n": []}, ValueError, "field 'n': .*label"),
        ({"n": [1, "1"]}, ValueError, "field 'n': the label '1' is given twice"),
        ({"n": [1, float("nan")]}, ValueError, "JSON has no number"),
        ({"n": [1, [2]]}, TypeError, "strings, numbers, booleans or None"),
    ],
    ids=str,
)
def test_bad_fields(fields, error, message):
    with pytest.raises(error, match=message):
        fields_for(fields)


@pytest.mark.hub
@pytest.mark.parametrize("name", [SMOL, GPT2])
def test_a_real_model(name):
    model, tokenizer = load_model(name)
    fields = {"tone": ["calm", "angry"], "stars": [1, 5], "sure": [True, False]}
    processor = sk.SemanticFieldsProcessor.from_model(model, tokenizer, fields, prune=0)
    inputs = tokenizer('{"tone": "angry", "stars": 1, "sure": true}\n', return_tensors="pt")
    out = model.generate(**inputs, logits_processor=[processor], max_new_tokens=40)
    text = tokenizer.decode(out[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    arguments = model, tokenizer, inputs.input_ids[0].tolist(), fields, parsed(text, fields)
    for key, probs in processor.field_probs(out).items():
        assert_same(probs[0], brute_force_field(*arguments, key, method="auto")[0])
        assert json.loads(text)[key] == fields[key][probs.argmax()]


@pytest.mark.hub
def test_a_tokenizer_without_braces_is_refused():
    with pytest.raises(ValueError, match="cannot write"):
        sk.SemanticFieldsProcessor.from_model(*load_model(T5), PLAIN)

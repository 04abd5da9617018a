"""`SemanticLogitsProcessor` on real models."""

import copy
import functools

import pytest
import torch

import semkernel as sk
from semkernel.backends import cpu
from tests.conftest import GPT2, SMOL, T5, load_model
from tests.scoring.brute_force import BruteForce

pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings("ignore:the model put only")]

EMOTIONS = ("joy", "anger", "fear")
TANGLED = ("card arrival", "card linking", "card", "disgust")
PROMPTS = [
    "Is it joy, anger or fear? I won!\nAnswer:",
    "Where is my card? Topic: card arrival.\nTopic:",
]


@functools.cache
def processor_for(name, labels=EMOTIONS, **options):
    return sk.SemanticLogitsProcessor.from_model(*load_model(name), labels, **options)


def encode(name, prompts, side=None):
    tokenizer = copy.deepcopy(load_model(name)[1])
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    side = side or ("right" if name == T5 else "left")
    return tokenizer(prompts, padding=True, padding_side=side, return_tensors="pt")


def generate(name, processor, inputs, **options):
    """The output, and each sequence's generated text."""
    model, tokenizer = load_model(name)
    options |= {"max_new_tokens": processor.max_new_tokens, "pad_token_id": tokenizer.eos_token_id}
    out = model.generate(**inputs, logits_processor=[processor], **options)
    new = getattr(out, "sequences", out)[:, 1 if name == T5 else inputs["input_ids"].shape[1] :]
    assert (new == tokenizer.eos_token_id).any(-1).all()
    texts = tokenizer.batch_decode(new, skip_special_tokens=True)
    return out, [text.strip() for text in texts]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", [SMOL, GPT2, T5])
@pytest.mark.parametrize(
    ("labels", "method", "tau"),
    [(EMOTIONS, "semantic", 0.3), (TANGLED, "auto", None), (("1", "2"), "constrained", None)],
    ids=str,
)
def test_padded_batch_matches_the_method_by_brute_force(name, labels, method, tau):
    processor = processor_for(name, labels, method=method, tau=tau, prune=0)
    inputs = encode(name, PROMPTS)
    out, texts = generate(name, processor, inputs)
    assert set(texts) <= set(labels)
    model, tokenizer = load_model(name)
    shorter = int(inputs["attention_mask"].sum(1).argmin())
    oracle = BruteForce(model, tokenizer, labels, method, tau)
    expected = oracle.probs(tokenizer.encode(PROMPTS[shorter]))
    assert_same(processor.label_probs(out, inputs)[shorter], expected)
    pruned = processor_for(name, labels, method=method, tau=tau).label_probs(out, inputs)
    torch.testing.assert_close(pruned[shorter], expected, atol=3e-3, rtol=0)


@pytest.mark.parametrize(
    ("form", "method"), [("prepared", "auto"), ("prepared", "semantic"), ("fused", "semantic")]
)
def test_generate_runs_our_kernel_and_emits_the_likeliest_label(form, method, monkeypatch):
    calls, solve = [], cpu.CpuBackend.solve
    monkeypatch.setattr(cpu.CpuBackend, "solve", lambda *a: calls.append(a) or solve(*a))
    monkeypatch.setattr("semkernel.ops.dispatch._routes", {})  # they hold the method as it was
    processor, inputs = processor_for(SMOL, form=form, method=method), encode(SMOL, PROMPTS[:1])
    generate(SMOL, processor, inputs)  # the first call also finds the backend
    calls.clear()
    out, texts = generate(SMOL, processor, inputs, output_logits=True, return_dict_in_generate=True)
    assert len(calls) == 1 + (method == "auto")  # which also reads for the plain logsumexp
    assert processor.backend_in_use() == "cpu"
    probs = processor.label_probs(out, inputs)
    assert texts == [processor.labels[probs.argmax()]]
    assert_same(probs, processor_for(SMOL, method=method).label_probs(out, inputs))
    assert out.logits[0].isfinite().all()


def test_the_tokenizers_default_padding_is_refused():
    inputs = encode(SMOL, [PROMPTS[0], "Mood:"], load_model(SMOL)[1].padding_side)
    with pytest.raises(ValueError, match='padding_side="left"'):
        generate(SMOL, processor_for(SMOL, method="auto"), inputs)


def test_a_model_that_never_writes_the_phrase():
    (model, tokenizer), inputs = load_model(GPT2), encode(GPT2, PROMPTS[:1])
    processor = processor_for(GPT2, after="Label:", budget=4, prune=0)
    out, (text,) = generate(GPT2, processor, inputs)
    assert text.partition("\nLabel:")[2].strip() in EMOTIONS
    before = out[0, : out[0].tolist().index(tokenizer.encode("Label")[0]) + 2].tolist()
    expected = BruteForce(model, tokenizer, EMOTIONS, "auto").probs(before)
    assert_same(processor.label_probs()[0], expected)


@pytest.mark.parametrize("form", ["prepared", "fused"])
def test_a_certain_digit_stays_certain(form):
    """The bare space that begins each spelling resembles every digit, and must not vote too."""
    model, tokenizer = load_model(SMOL)
    processor = sk.SemanticLogitsProcessor.from_model(model, tokenizer, list("12345"), form=form)
    out, _ = generate(SMOL, processor, encode(SMOL, ["Rating: 5\n" * 5 + "Rating:"]))
    assert processor.label_probs(out)[0, 4] == pytest.approx(0.95, abs=0.01)


def test_a_likely_first_word_does_not_win_for_an_unlikely_label():
    processor = processor_for(SMOL, ("positive", "no idea"))
    inputs = encode(SMOL, ["The reviews were good, with"])
    tokenizer, first = load_model(SMOL)[1], load_model(SMOL)[0](**inputs).logits[0, -1]
    assert first[tokenizer.encode(" no")[0]] > first[tokenizer.encode(" positive")[0]]
    out, texts = generate(SMOL, processor, inputs)
    assert texts == [processor.labels[processor.label_probs(out).argmax()]] == ["positive"]


@pytest.mark.parametrize("name", [SMOL, GPT2])
def test_a_prompts_last_space_changes_nothing(name):
    prompt, processor = "Emotions: joy, anger, fear.\nText: We won!\nEmotion:", processor_for(name)
    inputs = encode(name, [prompt, prompt + " "])
    out, (label, _) = generate(name, processor, inputs)
    assert_same(*processor.label_probs(out))
    plain, spaced = load_model(name)[1].batch_decode(out, skip_special_tokens=True)
    assert plain == spaced == f"{prompt} {label}"
    alone = encode(name, [prompt + " "])
    assert_same(
        processor.label_probs(load_model(name)[0](**alone), alone), processor.label_probs()[1:]
    )


def test_digits_keep_the_space_that_they_follow():
    processor, prompt = processor_for(SMOL, tuple("12345")), "Rating: 5\n" * 5 + "Rating: "
    out, _ = generate(SMOL, processor, encode(SMOL, [prompt]))
    assert load_model(SMOL)[1].decode(out[0], skip_special_tokens=True) == prompt + "5"
    expected = BruteForce(*load_model(SMOL), "12345", "auto").probs(out[0, :-2].tolist())
    assert_same(processor.label_probs(out)[0], expected)


@pytest.mark.parametrize(("end", "text"), [(":", " joy"), (":\n", "joy"), (': "', "joy")])
def test_a_label_begins_with_a_space_where_the_model_would_write_one(end, text):
    inputs = encode(SMOL, [f"Mood{end}{text}\n" * 3 + f"Mood{end}"])
    out, _ = generate(SMOL, processor_for(SMOL), inputs)
    assert load_model(SMOL)[1].decode(out[0, inputs.input_ids.shape[1] : -1]) == text


def test_low_label_mass_is_reported():
    processor = processor_for(GPT2)
    generate(GPT2, processor, encode(GPT2, ["The capital of France is"]))
    assert processor.label_mass() < 0.01
    with pytest.warns(sk.SemkernelWarning, match="on the labels"):
        processor.label_probs()

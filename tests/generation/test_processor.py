import copy
import functools

import pytest
import torch

import semkernel as sk
from semkernel.backends import cpu
from tests.conftest import GPT2, SMOL, T5, load_model
from tests.scoring.brute_force import brute_force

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


def encode(name, prompts):
    tokenizer = copy.deepcopy(load_model(name)[1])
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    side = "right" if name == T5 else "left"
    return tokenizer(prompts, padding=True, padding_side=side, return_tensors="pt")


def generate(name, processor, inputs, first=(), **options):
    """The output, and each sequence's generated text."""
    model, tokenizer = load_model(name)
    options = {"max_new_tokens": 12, "pad_token_id": tokenizer.eos_token_id} | options
    out = model.generate(
        **inputs, logits_processor=[*first, processor], output_logits=True,
        return_dict_in_generate=True, **options,
    )  # fmt: skip
    start = 1 if name == T5 else inputs["input_ids"].shape[1] if "input_ids" in inputs else 0
    assert (out.sequences[:, start:] == tokenizer.eos_token_id).any(
        -1
    ).all() or processor._guide.phrase
    texts = tokenizer.batch_decode(out.sequences[:, start:], skip_special_tokens=True)
    return out, [text.strip().lower() for text in texts]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", [SMOL, GPT2, T5])
@pytest.mark.parametrize(
    ("labels", "tau"), [(EMOTIONS, 0.3), (TANGLED, 0.8), (("1", "2"), None)], ids=str
)
def test_padded_batch_matches_the_method_by_brute_force(name, labels, tau):
    method = "constrained" if tau is None else "semantic"
    processor = processor_for(name, labels, method=method, tau=tau, prune=0)
    inputs = encode(name, PROMPTS)
    out, texts = generate(name, processor, inputs)
    assert set(texts) <= set(labels)
    model, tokenizer = load_model(name)
    shorter = int(inputs["attention_mask"].sum(1).argmin())
    expected = brute_force(model, tokenizer, labels, tokenizer.encode(PROMPTS[shorter]), tau)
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
    generate(SMOL, processor, inputs, max_new_tokens=2)  # the first call also finds the backend
    calls.clear()
    out, texts = generate(SMOL, processor, inputs)
    assert len(calls) == 1
    assert processor.backend_in_use() == "cpu"
    probs = processor.label_probs(out, inputs)
    assert texts == [processor.labels[probs.argmax()]]
    assert_same(probs, processor_for(SMOL, method=method).label_probs(out, inputs))
    assert out.logits[0].isfinite().all()


@pytest.mark.parametrize("name", [GPT2, T5])
@pytest.mark.parametrize(
    "options",
    [
        {
            "do_sample": True,
            "temperature": 5.0,
            "top_k": 3,
            "top_p": 0.9,
            "num_return_sequences": 3,
        },
        {"repetition_penalty": 3.0},
        {"num_beams": 2},
        {"num_beams": 12, "num_return_sequences": 2},
        {"num_beams": 3, "do_sample": True},
        {"min_new_tokens": 10},
        {"no_repeat_ngram_size": 1},
    ],
    ids=lambda options: "-".join(options),
)
def test_decoding_settings_give_a_label_and_the_same_probabilities(name, options):
    torch.manual_seed(0)
    processor, inputs = processor_for(name, TANGLED), encode(name, PROMPTS)
    expected = processor.label_probs(generate(name, processor, inputs)[0], inputs)
    out, texts = generate(name, processor, inputs, **options)
    assert set(texts) <= set(TANGLED)
    repeats = options.get("num_return_sequences", 1)
    assert_same(processor.label_probs(out, inputs), expected.repeat_interleave(repeats, 0))


def test_far_more_beams_than_spellings():
    inputs = encode(T5, PROMPTS)
    _, texts = generate(
        T5, processor_for(T5, ("1", "2")), inputs, num_beams=16, num_return_sequences=2
    )
    assert set(texts) <= {"1", "2"}


@pytest.mark.parametrize("draft", ["assistant", "lookup"])
def test_assisted_decoding(draft):
    processor, inputs = processor_for(GPT2, TANGLED), encode(GPT2, PROMPTS[1:])
    plain, expected = generate(GPT2, processor, inputs)
    assistant = copy.deepcopy(load_model(GPT2)[0])
    assistant.transformer.ln_f.weight.data.neg_()  # so that its drafts get rejected
    options = (
        {"assistant_model": assistant} if draft == "assistant" else {"prompt_lookup_num_tokens": 3}
    )
    processor.reset()
    out, texts = generate(GPT2, processor, inputs, **options)
    assert texts == expected
    assert_same(processor.label_probs(out, inputs), processor.label_probs(plain, inputs))


def test_scores_of_another_width_are_refused():
    with pytest.raises(ValueError, match="assistant model must share"):
        processor_for(GPT2)(torch.zeros(1, 3).long(), torch.zeros(1, 100))


def test_inputs_embeds():
    processor, inputs = processor_for(GPT2, TANGLED), encode(GPT2, PROMPTS)
    plain, expected = generate(GPT2, processor, inputs)
    embeds = load_model(GPT2)[0].get_input_embeddings()(inputs["input_ids"]).detach()
    embedded = {"inputs_embeds": embeds, "attention_mask": inputs["attention_mask"]}
    out, texts = generate(GPT2, processor, embedded)
    assert texts == expected
    assert_same(processor.label_probs(out, embedded), processor.label_probs(plain, inputs))


def test_reuse_across_calls():
    processor, first = processor_for(GPT2), PROMPTS[0]
    for prompt in (first, first, first[:-1], first, first + " joy\nAnd now? Answer:", "Mood:"):
        out, texts = generate(GPT2, processor, encode(GPT2, [prompt]))
        assert texts[0] in EMOTIONS
    processor.reset()
    sequel = {"input_ids": out.sequences, "attention_mask": torch.ones_like(out.sequences)}
    assert generate(GPT2, processor, sequel)[1][0] in EMOTIONS


@pytest.mark.parametrize("fill", [-torch.inf, torch.nan])
def test_a_row_without_a_distribution_still_gets_a_label(fill):
    spoil = [lambda _, scores: torch.full_like(scores, fill)]
    inputs = encode(GPT2, PROMPTS)
    _, texts = generate(GPT2, processor_for(GPT2, TANGLED), inputs, first=spoil, do_sample=True)
    assert set(texts) <= set(TANGLED)


def scripted(name, start, scripts):
    """A processor that makes each row say its script, in place of the model's own reasoning."""
    scripts = [load_model(name)[1].encode(script) for script in scripts]

    def say(input_ids, scores):
        scores, step = scores.clone(), input_ids.shape[1] - start
        for row in range(len(scores)):
            if step < len(script := scripts[row * len(scripts) // len(scores)]):
                scores[row] = -torch.inf
                scores[row, script[step]] = 0
        return scores

    return [say]


@pytest.mark.parametrize("num_beams", [1, 3])
def test_after_waits_for_the_phrase_in_generated_text(num_beams):
    prompt, scripts = (
        "Text: Ugh. Label: anger\nText: I won!",
        [" Good news. Label:", ' So, "Label:"'],
    )
    processor = processor_for(GPT2, TANGLED, after="Label: ", method="constrained", prune=0)
    inputs = encode(GPT2, [prompt] * 2)
    say = scripted(GPT2, inputs["input_ids"].shape[1], scripts)
    out, texts = generate(
        GPT2, processor, inputs, first=say, num_beams=num_beams, max_new_tokens=14
    )
    model, tokenizer = load_model(GPT2)
    for script, text, probs in zip(scripts, texts, processor.label_probs(out, inputs), strict=True):
        assert text.removeprefix(script.strip().lower()).strip() in TANGLED
        assert_same(
            probs, brute_force(model, tokenizer, TANGLED, tokenizer.encode(prompt + script))
        )


def test_after_without_a_match_gives_nan_and_a_warning():
    processor, inputs = processor_for(GPT2, after="Label:"), encode(GPT2, ["Label: one"] * 2)
    say = scripted(GPT2, 3, [" two three four five", " Label:"])
    out, _ = generate(GPT2, processor, inputs, first=say, max_new_tokens=4)
    with pytest.warns(sk.SemkernelWarning, match="1 of 2 sequences"):
        probs = processor.label_probs(out, inputs)
    assert probs.isnan().all(-1).tolist() == [True, False]


@pytest.mark.parametrize("form", ["prepared", "fused"])
def test_a_certain_digit_stays_certain(form):
    """The bare space that begins each spelling resembles every digit, and must not vote too."""
    model, tokenizer = load_model(SMOL)
    processor = sk.SemanticLogitsProcessor.from_model(model, tokenizer, list("12345"), form=form)
    inputs = encode(SMOL, ["Rating: 5\n" * 5 + "Rating:"])
    out, _ = generate(SMOL, processor, inputs)
    assert processor.label_probs(out, inputs)[0, 4] == pytest.approx(0.95, abs=0.01)


def test_low_label_mass_is_reported():
    processor, inputs = processor_for(GPT2), encode(GPT2, ["The capital of France is"])
    out, _ = generate(GPT2, processor, inputs)
    assert processor.label_mass(out, inputs) < 0.01
    with pytest.warns(sk.SemkernelWarning, match="on the labels"):
        processor.label_probs(out, inputs)


def test_label_probs_says_what_it_needs():
    processor, inputs = processor_for(GPT2, TANGLED), encode(GPT2, PROMPTS[1:])
    generate(GPT2, processor, encode(GPT2, PROMPTS[:1]))
    with pytest.raises(ValueError, match="not of the latest call"):
        processor.label_probs(inputs["input_ids"], None)

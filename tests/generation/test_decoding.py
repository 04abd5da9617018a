"""`label_probs` in every way of calling a model, against plain forward passes."""

import copy
import pickle

import pytest
import torch

import semkernel as sk
from semkernel.models.forward import with_cache
from tests.generation import tiny
from tests.generation.tiny import TANGLED, TEXTS, WORDS, assert_same, encode, generate

pytestmark = pytest.mark.filterwarnings("ignore:the model put only")

WITH_LOGITS = {"output_logits": True, "return_dict_in_generate": True}


def labels_in(out, inputs, kind="qwen3"):
    return [answer.strip() for answer in tiny.answers(out, inputs, kind)]


@pytest.mark.parametrize("labels", [WORDS, TANGLED], ids=["words", "tangled"])
@pytest.mark.parametrize("form", ["prepared", "fused"])
@pytest.mark.parametrize(
    ("method", "tau"), [("auto", None), ("semantic", 0.2), ("constrained", None)]
)
def test_each_method(labels, form, method, tau):
    processor = tiny.processor(labels, method=method, tau=tau, form=form)
    out, oracle = generate(processor, encode()), tiny.oracle(labels, method=method, tau=tau)
    results = zip(processor.label_probs(out), processor.label_mass(out), strict=True)
    for text, result in zip(TEXTS, results, strict=True):
        assert_same(result, oracle.probs_and_mass(tiny.tokenizer().encode(text)))


def test_the_methods_and_the_texts_can_be_told_apart():
    prompt = tiny.tokenizer().encode(TEXTS[0])
    others = [tiny.oracle(method="constrained").probs(prompt), *tiny.expected()[1:]]
    assert all((each - tiny.expected()[0]).abs().max() > 1e-3 for each in others)


@pytest.mark.parametrize("options", [{}, WITH_LOGITS], ids=["plain", "with logits"])
@pytest.mark.parametrize(
    ("kind", "mode"),
    [("qwen3", mode) for mode in tiny.BATCHED + tiny.ASSISTED]
    + [("t5", mode) for mode in tiny.BATCHED],
)
def test_decoding_settings_give_a_label_and_the_raw_probabilities(kind, mode, options):
    texts, sources = tiny.texts_for(mode)
    processor, inputs = tiny.processor(kind=kind), encode(texts, kind)
    out = generate(processor, inputs, kind, **tiny.decoding(mode), **options)
    assert set(labels_in(out, inputs, kind)) <= set(TANGLED)
    for arguments in (), (out, inputs), (out,), (copy.deepcopy(out), inputs):
        assert_same(processor.label_probs(*arguments), tiny.expected(kind=kind)[sources])


OTHER_OPTIONS = [
    {"min_new_tokens": 5},
    {"use_cache": False},
    {"guidance_scale": 2.0},
    {"prefill_chunk_size": 3},
    {"cache_implementation": "static", "disable_compile": True},
    {"renormalize_logits": True, "suppress_tokens": list(range(2, 400))},
]


@pytest.mark.parametrize("options", OTHER_OPTIONS, ids=lambda options: next(iter(options)))
@pytest.mark.parametrize("kind", ["qwen3", "t5"])
def test_other_options_leave_the_label_and_its_probabilities(kind, options):
    if kind == "t5" and options.keys() & {"guidance_scale", "prefill_chunk_size"}:  # causal only
        options = {"encoder_repetition_penalty": 3.0}
    texts = TEXTS[:1] if "guidance_scale" in options else TEXTS
    processor, inputs = tiny.processor(kind=kind), encode(texts, kind)
    out = generate(processor, inputs, kind, max_new_tokens=20, **options)
    expected = tiny.expected(kind=kind)[: len(texts)]
    assert_same(processor.label_probs(out), expected)
    assert labels_in(out, inputs, kind) == [TANGLED[i] for i in expected.argmax(1)]


def test_one_token_is_enough_for_the_probabilities():
    generate(tiny.processor(), encode(), max_new_tokens=1)
    assert_same(tiny.processor().label_probs(), tiny.expected())


def test_a_call_may_go_on_from_the_users_cache_which_is_left_as_generate_leaves_it():
    inputs = encode(TEXTS[:1])
    with torch.no_grad():
        cache = tiny.model()(inputs.input_ids[:, :3])[1]
    out = generate(tiny.processor(), {**inputs, **with_cache(tiny.model(), cache)})
    assert_same(tiny.processor().label_probs(out), tiny.expected()[:1])
    with torch.no_grad():
        plain = tiny.model()(out[:, :-1])[1]
    for layer, expected in zip(cache.layers, plain.layers, strict=True):
        assert_same((layer.keys, layer.values), (expected.keys, expected.values))


@pytest.mark.parametrize(
    ("kind", "mode"),
    [("qwen3", mode) for mode in ("greedy", "sampling", "beams", "assistant")] + [("t5", "beams")],
)
def test_the_prompt_is_computed_once(kind, mode):
    texts = [text * 9 for text in tiny.texts_for(mode)[0]]
    processor, inputs, model = tiny.processor(kind=kind), encode(texts, kind), tiny.model(kind)
    generate(processor, inputs, kind)  # the first call also tries its route
    reads = []
    first_layer = model.encoder.block[0] if kind == "t5" else model.model.layers[0]
    with first_layer.register_forward_pre_hook(lambda _, args: reads.append(args[0].shape[1])):
        out = generate(processor, inputs, kind, **tiny.decoding(mode))
        with tiny.passes_of(model) as later:
            processor.label_probs(out), processor.label_mass(), processor.results()
    assert sum(length >= inputs.input_ids.shape[1] for length in reads) == 1
    assert not later


def test_labels_that_the_first_token_settles_need_no_further_pass():
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.add_tokens(["1", "2", " 1", " 2"])
    processor = sk.SemanticLogitsProcessor.from_model(tiny.model(), tokenizer, ["1", "2"])
    with tiny.passes_of(tiny.model()) as lengths:
        assert processor.label_probs(generate(processor, encode())).isfinite().all()
    assert lengths == [encode().input_ids.shape[1], 1]


@pytest.mark.parametrize("prune", [0, 0.001, 0.05])
def test_guessing_saves_passes_and_changes_no_result(prune, monkeypatch):
    arguments = tiny.model(), tiny.tokenizer(), TANGLED
    processor, found = sk.SemanticLogitsProcessor.from_model(*arguments, prune=prune), []
    generate(processor, encode(TEXTS[:1]))
    for guesses in 0, 8:
        monkeypatch.setattr("semkernel.scoring.paths._GUESSES_EACH", guesses)
        with tiny.passes_of(tiny.model()) as lengths:
            generate(processor, encode(TEXTS[:1]), max_new_tokens=1)
        found.append((len(lengths), processor.label_probs()))
    assert found[1][0] < found[0][0] or (prune and found[1][0] == found[0][0])
    assert_same(found[1][1], found[0][1])


def test_many_continuations_are_taken_a_few_at_a_time(monkeypatch):
    monkeypatch.setattr("semkernel.generation.label_step._LOGITS_AT_ONCE", 4 * 400)
    sizes = []
    generate(tiny.processor(), encode())
    with tiny.model().lm_head.register_forward_hook(lambda *x: sizes.append(x[2][..., 0].numel())):
        generate(tiny.processor(), encode())
    assert_same(tiny.processor().label_probs(), tiny.expected())
    assert 4 <= max(sizes) <= 8


@pytest.mark.parametrize("kind", ["qwen3", "t5"])
def test_inputs_embeds(kind):
    processor, inputs = tiny.processor(kind=kind), dict(encode(kind=kind))
    inputs["inputs_embeds"] = tiny.model(kind).get_input_embeddings()(inputs.pop("input_ids"))
    out = generate(processor, inputs, kind)
    assert set(labels_in(out, inputs, kind)) <= set(TANGLED)
    assert_same(processor.label_probs(out, inputs), tiny.expected(kind=kind))
    assert_same(processor.label_probs(), tiny.expected(kind=kind))


def test_a_decoders_prompt():
    processor, inputs = tiny.processor(kind="t5"), dict(encode(TEXTS[:1], "t5"))
    inputs["decoder_input_ids"] = encode(["So."]).input_ids
    out = generate(processor, inputs, "t5")
    expected = tiny.oracle(kind="t5").probs(*map(tiny.tokenizer().encode, (TEXTS[0], "So.")))
    assert_same(processor.label_probs(out, inputs)[0], expected)


@pytest.mark.parametrize("kind", ["qwen3", "t5"])
@pytest.mark.parametrize("options", [{}, WITH_LOGITS], ids=["plain", "with logits"])
def test_an_earlier_output_is_not_taken_for_the_latest(kind, options):
    processor = tiny.processor(kind=kind)
    inputs, later = encode(kind=kind), encode(TEXTS[::-1], kind)
    out = generate(processor, inputs, kind, **options)
    generate(processor, later, kind)
    for arguments in (out,), (out, inputs), (copy.deepcopy(out), inputs):
        assert_same(processor.label_probs(*arguments), tiny.expected(kind=kind))
    with pytest.raises(ValueError, match="generate's inputs"):
        processor.label_probs(copy.deepcopy(out))


def test_a_model_that_changes_after_a_call_leaves_its_result():
    model, inputs = copy.deepcopy(tiny.model()), encode(TEXTS[:1])
    processor = sk.SemanticLogitsProcessor.from_model(model, tiny.tokenizer(), TANGLED, prune=0)
    out = model.generate(**inputs, logits_processor=[processor], max_new_tokens=1)
    forward = model(**inputs)
    model.model.layers[0].mlp.down_proj.weight.data.neg_()
    assert_same(processor.label_probs(), tiny.expected()[:1])
    model.generate(**inputs, logits_processor=[processor], max_new_tokens=1)
    assert (processor.label_probs().cpu() - tiny.expected()[:1]).abs().max() > 0.01
    assert_same(processor.label_probs(out, inputs), tiny.expected()[:1])
    with pytest.raises(ValueError, match="keep its weights"):
        processor.label_probs(forward, inputs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_other_types_with_a_static_cache(dtype):
    model = copy.deepcopy(tiny.model()).to(dtype)
    arguments = model, tiny.tokenizer(), WORDS
    processor = sk.SemanticLogitsProcessor.from_model(*arguments, prune=0)
    monitor = sk.SemanticMonitor.from_model(*arguments)
    options = {"cache_implementation": "static", "disable_compile": True, "max_new_tokens": 9}
    out = model.generate(**encode(), logits_processor=[processor, monitor], **options)
    assert set(labels_in(out, encode())) <= set(WORDS)
    rounding = max(1e-5, 8 * torch.finfo(dtype).eps)
    assert (processor.label_probs().cpu() - tiny.expected(WORDS)).abs().max() < rounding
    assert monitor.trace().probs[:, 0].isfinite().all()


def test_the_inputs_may_be_refilled_after_the_call():
    processor, inputs = tiny.processor(), encode()
    out = generate(processor, inputs)
    for tensor in inputs.values():
        tensor.copy_(tensor.flip(0))
    assert_same(processor.label_probs(out), tiny.expected())


def test_a_forward_pass_after_a_cache_is_not_run_again_without_it():
    ids = encode(TEXTS[:1]).input_ids
    inputs = {"input_ids": ids[:, -1:], **with_cache(tiny.model(), tiny.model()(ids[:, :-1])[1])}
    out, arguments = tiny.model()(**inputs), (tiny.model(), tiny.tokenizer(), WORDS)
    with pytest.raises(ValueError, match=r"a cache.* prune=0\.1"):
        tiny.processor(WORDS).label_probs(out, inputs)
    estimating = sk.SemanticLogitsProcessor.from_model(*arguments, prune=0.9)
    assert_same(estimating.label_probs(out, inputs), estimating.label_probs(tiny.model()(ids), ids))


def test_label_probs_says_what_it_needs():
    processor, inputs = tiny.processor(), encode()
    out = generate(processor, inputs)
    with pytest.raises(ValueError, match="does not begin with these inputs"):
        processor.label_probs(out, encode(TEXTS[::-1]))
    for other in out.tolist(), out[0], "joy":
        with pytest.raises(TypeError, match="output must be all that generate"):
            processor.label_probs(other)
    processor.reset()
    with pytest.raises(ValueError, match="no call to report on"):
        processor.label_probs()


def test_a_prompt_may_be_the_last_output_or_any_part_of_it():
    processor, ids = tiny.processor(), encode(TEXTS[:1]).input_ids
    for keep in (1, 1, 0, -1, 2):
        out = generate(processor, {"input_ids": ids, "attention_mask": torch.ones_like(ids)})
        assert labels_in(out, {"input_ids": ids})[0] in TANGLED
        assert_same(processor.label_probs()[0], tiny.oracle().probs(ids[0].tolist()))
        ids = out[:, : ids.shape[1] + keep]


@pytest.mark.parametrize("fill", [-torch.inf, torch.nan])
def test_a_row_without_a_distribution_still_gets_a_label(fill):
    spoil = [lambda _, scores: torch.full_like(scores, fill)]
    out = generate(tiny.processor(), encode(), first=spoil, do_sample=True)
    assert set(labels_in(out, encode())) <= set(TANGLED)


def test_scores_of_another_width_are_refused():
    with pytest.raises(ValueError, match="assistant model must share"):
        tiny.processor()(torch.zeros(1, 3).long(), torch.zeros(1, 100))


@torch.no_grad()
def test_a_loop_of_ones_own_that_reorders_its_rows():
    processor, rows = tiny.processor(), [tiny.tokenizer().encode(text)[:2] for text in TEXTS]
    processor.reset()
    for _ in range(2):
        ids = torch.tensor(rows, device=tiny.DEVICE)
        for _ in range(processor.max_new_tokens):
            steered = processor(ids, tiny.model()(ids).logits[:, -1])
            ids = torch.cat([ids, steered.argmax(-1, keepdim=True)], 1).roll(1, 0)
        inputs = {"input_ids": ids[:, :2]}
        assert set(labels_in(ids, inputs)) <= set(TANGLED)
        expected = [tiny.oracle().probs(row) for row in inputs["input_ids"].tolist()]
        assert_same(processor.label_probs(ids, inputs), torch.stack(expected))


def own_loop(processor, inputs, kind, keeps_logits):
    """Greedy search without a cache. A copy of the logits hides the pass that gave them."""
    model, mask = tiny.model(kind), inputs["attention_mask"]
    ids = torch.ones_like(mask[:, :1]) if kind == "t5" else inputs["input_ids"]
    processor.reset()
    for step in range(processor.max_new_tokens):
        fed = {
            "input_ids": ids,
            "attention_mask": torch.nn.functional.pad(mask, (0, step), value=1),
        }
        with torch.no_grad():
            output = model(**({**inputs, "decoder_input_ids": ids} if kind == "t5" else fed))
        logits = output.logits[:, -1]
        if not keeps_logits:
            logits, output = logits.clone(), None
        ids = torch.cat([ids, processor(ids, logits).argmax(-1, keepdim=True)], 1)
    return ids


@pytest.mark.parametrize(
    ("kind", "texts", "keeps_logits"),
    [("qwen3", TEXTS, True), ("t5", TEXTS, True), ("qwen3", TEXTS[:1], False)],
)
def test_a_loop_of_ones_own_writes_the_likeliest_label(kind, texts, keeps_logits):
    processor, inputs = tiny.processor(kind=kind), encode(texts, kind)
    ids = own_loop(processor, inputs, kind, keeps_logits)
    expected = tiny.expected(kind=kind)[: len(texts)]
    assert labels_in(ids, inputs, kind) == [TANGLED[i] for i in expected.argmax(1)]
    for arguments in (), (ids,), (ids, inputs):
        assert_same(processor.label_probs(*arguments), expected)


@pytest.mark.parametrize("kind", ["qwen3", "t5"])
def test_a_loop_that_hides_its_inputs_never_reports_an_estimate(kind):
    processor, inputs = tiny.processor(kind=kind), encode(kind=kind)
    ids = own_loop(processor, inputs, kind, keeps_logits=False)
    assert set(labels_in(ids, inputs, kind)) <= set(TANGLED)
    assert_same(processor.label_probs(ids, inputs), tiny.expected(kind=kind))
    with pytest.raises(ValueError, match="pass its sequences and its inputs"):
        processor.label_probs()


def test_a_wrapper_may_pass_only_some_rows():
    processor, texts = tiny.processor(), [TEXTS[0], TEXTS[0].replace("lost", "found")]
    steer = lambda ids, scores: torch.cat([processor(ids[:1], scores[:1]), scores[1:]])  # noqa: E731
    generate(steer, encode(texts), max_new_tokens=processor.max_new_tokens)
    assert_same(processor.label_probs(), tiny.expected()[:1])


def test_the_logits_of_a_forward_pass():
    processor, inputs = tiny.processor(), encode(TEXTS[:1])
    out = tiny.model()(**inputs)
    for logits in (out, out.logits, out.logits[:, -1], out.logits.double()):
        assert_same(processor.label_probs(logits, inputs), tiny.expected()[:1])
    with pytest.raises(ValueError, match=r"label_probs\(out, inputs\)"):
        processor.label_probs(out)
    with pytest.raises(ValueError, match="where each prompt ends"):
        processor.label_probs(tiny.model()(**encode()))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_works_alone(duplicate):
    generate(tiny.processor(), encode())
    model, other = duplicate((tiny.model(), tiny.processor()))
    model.generate(**encode(TEXTS[:1]), logits_processor=[other], max_new_tokens=1)
    assert_same(other.label_probs(), tiny.expected()[:1])
    assert_same(tiny.processor().label_probs(), tiny.expected())

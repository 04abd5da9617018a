"""The hook and the wrapper: what they see, and that they leave no trace."""

import contextlib
import copy
import gc
import inspect
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import semkernel as sk
from semkernel.models.forward import with_cache
from tests.generation import tiny
from tests.generation.test_fields import PLAIN, fields_for
from tests.generation.test_monitor import check as check_trace
from tests.generation.tiny import TANGLED, TEXTS, WORDS, assert_same, encode, generate

pytestmark = pytest.mark.filterwarnings("ignore:the model put only")

LOOP = """
import torch

def generate(model, input_ids, logits_processor, max_new_tokens, **_):
    for _ in range(max_new_tokens):
        logits = model(input_ids).logits[:, -1]{copied}
        scores = logits + 9 * (torch.arange(400, device=logits.device) % 2)
        for processor in {processors}:
            scores = processor(input_ids, scores)
        input_ids = torch.cat([input_ids, scores.argmax(-1, keepdim=True)], 1)
    return input_ids
"""


def fresh(labels=TANGLED):
    model = (
        transformers.AutoModelForCausalLM.from_config(copy.deepcopy(tiny.model().config))
        .to(tiny.DEVICE)
        .eval()
    )
    model.load_state_dict(tiny.model().state_dict())
    return model, lambda kind=sk.SemanticLogitsProcessor, **options: kind.from_model(
        model, tiny.tokenizer(), labels, **options
    )


@contextlib.contextmanager
def without_collector():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def test_the_model_is_as_it_was_once_its_last_processor_is_gone():
    model, build = fresh(WORDS)
    before, signature = {*vars(model)}, inspect.signature(model.generate)
    with without_collector():
        processor, monitor = build(after="Label:", budget=2), build(sk.SemanticMonitor)
        out = model.generate(**encode(), logits_processor=[processor, monitor], max_new_tokens=20)
        assert inspect.signature(model.generate) == signature
        del processor
        assert len(model._forward_hooks) == 1
        del monitor
        assert ({*vars(model)}, model._forward_hooks) == (before, {})
        alive = weakref.ref(model)
        del model, build
        assert alive() is None
        assert len(out) == len(TEXTS)


def test_another_wrapper_of_generate_stays_whether_it_came_first_or_last():
    (model, build), calls = fresh(), []

    def wrap(name):
        inner = model.generate
        model.generate = lambda **kwargs: calls.append(name) or inner(**kwargs)
        return model.generate

    first = wrap("first")
    build()
    assert model.generate is first
    older, last = build(prune=0), wrap("last")
    for processor in older, build(prune=0):
        model.generate(**encode(), logits_processor=[processor], max_new_tokens=1, num_beams=2)
        assert_same(processor.label_probs(), tiny.expected())
    del older, processor
    assert (model.generate, calls) == (last, ["last", "first"] * 2)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_the_model_is_its_own_and_needs_nothing_of_ours(duplicate):
    model, build = fresh()
    processor, options = build(), {**encode(), "max_new_tokens": 3}
    other, expected = duplicate(model), model.generate(**options)
    assert b"semkernel" not in pickle.dumps(model)
    model.lm_head.weight.data.neg_()
    assert other.generate(**options).equal(expected)
    assert torch.compile(other, fullgraph=True, backend="eager")(expected).logits.isfinite().all()
    assert processor.labels


@pytest.mark.parametrize("with_processor", [False, True])
def test_no_cache_and_no_logits_outlive_their_owner(with_processor):
    model, build = fresh()
    processor, options = build(), {"max_new_tokens": 3, "return_dict_in_generate": True}
    with without_collector():
        out = model.generate(**encode(), logits_processor=[processor] * with_processor, **options)
        cache, sequences = weakref.ref(out[-1]), out.sequences
        with torch.no_grad():
            out = model(sequences)
        logits, other = out.logits, weakref.ref(out[1])
        del out
        assert (cache(), other()) == (None, None)
        logits = weakref.ref(logits)
        assert logits() is None


@pytest.mark.slow
def test_a_compiled_generate_keeps_one_graph_and_shows_its_raw_logits():
    (model, build), graphs = fresh(WORDS), []
    torch.compiler.reset()
    backend = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
    config = transformers.CompileConfig(fullgraph=True, backend=backend, mode=None)
    config._compile_all_devices = True
    options = {
        "cache_implementation": "static",
        "compile_config": config,
        "repetition_penalty": 3.0,
    }
    processor, monitor = build(after="Label:", budget=2, prune=0), build(sk.SemanticMonitor)
    for _ in range(2):
        out = model.generate(
            **encode(), logits_processor=[processor, monitor], max_new_tokens=12, **options
        )
    assert len(graphs) == 1
    check_trace(monitor.trace(), out, encode(), TEXTS)
    again = tiny.processor(WORDS, after="Label:", budget=2).label_probs(out, encode())
    assert_same(processor.label_probs(out), again)


@pytest.mark.slow
def test_threads_that_share_a_compiled_generate_see_their_own_passes():
    (model, build), both_have_run = fresh(WORDS), threading.Barrier(2, timeout=60)
    config = transformers.CompileConfig(fullgraph=True, backend="eager", mode=None)
    config._compile_all_devices = True
    monitor = build(sk.SemanticMonitor)

    def run(text, first):
        cache = transformers.StaticCache(model.config, max_cache_len=20)
        inputs = encode([text])
        say = tiny.scripted(inputs, [" joy joy joy"])
        options = {"compile_config": config, "max_new_tokens": 3, **with_cache(model, cache)}
        out = model.generate(**inputs, logits_processor=[*say, *first, monitor], **options)
        check_trace(monitor.trace(out), out, inputs, [text])

    run(TEXTS[0], [])
    in_step = [lambda _, scores: both_have_run.wait() * 0 + scores]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, TEXTS[:2], [in_step] * 2))


@pytest.mark.slow
@pytest.mark.parametrize("how", ["forward", "module"])
def test_our_own_passes_are_not_compiled(how):
    counts = []
    for with_processor in False, True:
        (model, build), graphs = fresh(), []
        torch.compiler.reset()
        options = {"fullgraph": True, "backend": lambda x, _, to=graphs: to.append(x) or x}
        if how == "forward":
            model.forward = torch.compile(model.forward, **options)
        else:
            model.compile(**options)
        processors = [build(prune=0)] if with_processor else []
        model.generate(
            **encode(), logits_processor=processors, max_new_tokens=2, cache_implementation="static"
        )
        counts.append(len(graphs))
    assert counts[0] == counts[1] > 0
    assert_same(processors[0].label_probs(), tiny.expected())


def test_a_model_that_drafts_for_itself():
    inputs, options = encode(TEXTS[:1]), {"assistant_early_exit": 1, "max_new_tokens": 20}
    try:
        fresh()[0].generate(**inputs, **options)
    except TypeError:
        pytest.skip("early exit fails by itself in this release of transformers")
    model, build = fresh(WORDS)
    processor, monitor = build(after="Label:", budget=2, prune=0), build(sk.SemanticMonitor)
    out = model.generate(**inputs, logits_processor=[processor, monitor], **options)
    assert out.equal(generate(tiny.processor(WORDS, after="Label:", budget=2), inputs))
    assert_same(
        processor.label_probs(), tiny.processor(WORDS, after="Label:", budget=2).label_probs()
    )
    check_trace(monitor.trace(), out, inputs, TEXTS[:1])


def custom_folder(tmp_path, copied="", processors="logits_processor"):
    (tmp_path / "custom_generate").mkdir()
    code = LOOP.format(copied=copied, processors=processors)
    (tmp_path / "custom_generate" / "generate.py").write_text(code)
    return {"custom_generate": str(tmp_path), "trust_remote_code": True}


@pytest.mark.parametrize("copied", ["", ".clone()"])
def test_a_custom_generate(tmp_path, copied):
    processor, inputs = tiny.processor(), encode(TEXTS[:1])
    out = generate(processor, inputs, **custom_folder(tmp_path, copied))
    assert_same(processor.label_probs(out), tiny.expected()[:1])
    assert tiny.answers(out, inputs)[0].strip() == TANGLED[tiny.expected()[0].argmax()]


def test_a_call_that_drops_the_processor_is_refused_and_leaves_no_older_result(tmp_path):
    dropping = custom_folder(tmp_path, processors="[]")
    for options, cause in (dropping, "never called"), ({"cache_implementation": "paged"}, "paged"):
        generate(processor := tiny.processor(), encode())
        with pytest.raises(ValueError, match=cause):
            generate(processor, encode(TEXTS[:1]), **options)
        with pytest.raises(ValueError, match="no call to report on"):
            processor.label_probs()


def test_two_steering_processors_are_refused():
    with pytest.raises(ValueError, match="two processors"):
        generate(tiny.processor(), encode(), first=[fields_for(PLAIN)])


def test_a_generate_that_was_bound_earlier_still_gives_the_raw_probabilities():
    model, build = fresh()
    bound = model.generate
    processor = build(prune=0)
    bound(**encode(), logits_processor=[processor], max_new_tokens=3, repetition_penalty=3.0)
    assert_same(processor.label_probs(), tiny.expected())
    with pytest.raises(ValueError, match="padded on the right"):
        bound(**encode(side="right"), logits_processor=[processor], max_new_tokens=1)


def test_a_copy_of_a_processor_serves_the_same_model_unless_that_is_copied_too():
    model, build = fresh()
    processor, options = build(prune=0), {"num_beams": 2, "max_new_tokens": 1}
    for its_model, other in (model, copy.deepcopy(processor)), copy.deepcopy((model, processor)):
        its_model.generate(**encode(), logits_processor=[other], **options)
        assert_same(other.label_probs(), tiny.expected())

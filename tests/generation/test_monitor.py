import weakref

import pytest
import torch

import semkernel as sk
from tests.generation import tiny
from tests.generation.tiny import TEXTS, WORDS, assert_same, encode, generate


def monitor_for(kind="qwen3", labels=WORDS, **options):
    return sk.SemanticMonitor.from_model(tiny.model(kind), tiny.tokenizer(), labels, **options)


def check(trace, out, inputs, texts, kind="qwen3", **method):
    oracle, rows = tiny.oracle(WORDS, kind, **method), tiny.new_tokens(out, inputs, kind)
    assert trace.probs.shape == (len(rows), len(rows[0]), len(WORDS))
    for text, row, probs, mass in zip(texts, rows, *trace, strict=True):
        prompt, n_steps = tiny.tokenizer().encode(text), [*row, 0].index(0) + 1
        for step in range(min(n_steps, len(row))):
            expected = oracle.probs_and_mass(prompt, row[:step], with_paths=False)
            assert_same((probs[step], mass[step]), expected)
        assert probs[n_steps:].isnan().all()
        assert mass[n_steps:].isnan().all()


@pytest.mark.parametrize(
    ("kind", "mode"),
    [("qwen3", mode) for mode in tiny.BATCHED + tiny.ASSISTED] + [("t5", "beams")],
)
def test_it_changes_nothing_and_traces_the_raw_logits(kind, mode):
    (texts, sources), monitor, options = (
        tiny.texts_for(mode),
        monitor_for(kind),
        tiny.decoding(mode),
    )
    inputs = encode(texts, kind)
    out = generate(monitor, inputs, kind, **options)
    assert out.equal(generate(lambda _, scores: scores, inputs, kind, **options))
    check(monitor.trace(out, inputs), out, inputs, [texts[i] for i in sources], kind)
    check(monitor.trace(), out, inputs, [texts[i] for i in sources], kind)


@pytest.mark.parametrize("form", ["prepared", "fused"])
@pytest.mark.parametrize(("method", "tau"), [("semantic", 0.2), ("constrained", None)])
def test_each_method(form, method, tau):
    monitor = monitor_for(method=method, tau=tau, form=form)
    out = generate(monitor, encode(), max_new_tokens=2)
    check(monitor.trace(), out, encode(), TEXTS, method=method, tau=tau)


@pytest.mark.parametrize("mode", ["sampling", "beams", *tiny.ASSISTED])
def test_behind_a_processor_that_looks_ahead(mode):
    (texts, sources), monitor = tiny.texts_for(mode), monitor_for()
    processor, inputs = tiny.processor(after="Label:", budget=10), encode(texts)
    options = {"first": [processor], "max_new_tokens": processor.max_new_tokens}
    out = generate(monitor, inputs, **options, **tiny.decoding(mode))
    check(monitor.trace(out), out, inputs, [texts[i] for i in sources])
    assert all("Label:" in answer for answer in tiny.answers(out, inputs))


def test_behind_a_processor_that_ends_rows_at_different_steps():
    monitor, inputs = monitor_for(), encode()
    say = tiny.scripted(inputs, ["</s>", " joy joy</s>", " joy"])
    out = generate(monitor, inputs, first=say)
    check(monitor.trace(), out, inputs, TEXTS)
    assert monitor.trace().label_mass.isfinite().sum(1).tolist() == [1, 3, 6]


def test_a_pad_token_within_the_text_does_not_end_it():
    monitor, inputs = monitor_for(), encode()
    out = generate(monitor, inputs, first=tiny.scripted(inputs, [" joy<pad> joy"]))
    check(monitor.trace(out), out, inputs, TEXTS)


@pytest.mark.parametrize("num_beams", [1, 2])
def test_rows_that_a_stop_string_ends(num_beams):
    monitor, inputs = monitor_for(), encode()
    say = tiny.scripted(inputs, [" joy card", " joy joy joy joy card", " joy" * 6])
    options = {"stop_strings": "card", "tokenizer": tiny.tokenizer(), "num_beams": num_beams}
    mass = monitor.trace(generate(monitor, inputs, first=say, **options)).label_mass
    assert mass[:, :2].isfinite().all()
    assert mass[:, 3].isnan().tolist() == [True, False, False]


def test_a_step_after_every_sequence_has_ended_is_left_out():
    monitor, ids = monitor_for(), torch.tensor([[5, 6, 0]], device=tiny.DEVICE)
    for length in 1, 2, 3:
        monitor(ids[:, :length], tiny.model()(ids[:, :length]).logits[:, -1].double())
    assert monitor.trace().label_mass.isfinite().tolist() == [[True, True]]


def test_only_the_latest_call_is_kept():
    monitor = monitor_for()
    with pytest.raises(ValueError, match="no call to report on"):
        monitor.trace()
    out = generate(monitor, encode())
    latest = generate(monitor, encode(TEXTS[::-1]), max_new_tokens=2)
    check(monitor.trace(), latest, encode(), TEXTS[::-1])
    with pytest.raises(ValueError, match="not of the latest call"):
        monitor.trace(out)


@pytest.mark.parametrize(
    ("kind", "alike"),
    [(sk.SemanticMonitor, lambda _, x: x), (sk.SemanticLogitsProcessor, lambda _, x: x.clone())],
)
def test_logits_live_no_longer_than_without_it(kind, alike):
    def alive_at_each_step(processor):
        seen, counts = [], []

        def watch(_, scores):
            seen.append(weakref.ref(scores.untyped_storage()))
            counts.append(sum(each() is not None for each in seen))
            return scores

        generate(processor, encode(), first=[watch], max_new_tokens=2)
        return [*counts, sum(each() is not None for each in seen)]

    processor = kind.from_model(tiny.model(), tiny.tokenizer(), WORDS)
    assert alive_at_each_step(processor) == alive_at_each_step(alike)


def test_a_label_of_several_tokens_is_refused():
    with pytest.raises(ValueError, match=r"\['card lost', 'card found', 'card'\] take several"):
        monitor_for(labels=tiny.TANGLED)

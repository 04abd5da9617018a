"""What a step does, counted and not timed: nothing for each row, no upload and no wait."""

import sys
from contextlib import ExitStack

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from semkernel.generation.padding import PendingCheck
from tests.conftest import ROOT
from tests.generation import tiny
from tests.generation.test_fields import PLAIN, fields_for
from tests.generation.test_monitor import monitor_for
from tests.generation.tiny import TEXTS, encode, generate

STEERERS = {
    "labels": tiny.processor,
    "fused": lambda: tiny.processor(form="fused", method="semantic"),
    "constrained": lambda: tiny.processor(method="constrained"),
    "fields": lambda: fields_for(PLAIN),
    "monitor": monitor_for,
}
SAMPLING = pytest.mark.parametrize("do_sample", [False, True])


class Crossings:
    """On the CPU, lists the calls that on a GPU would wait for it, or copy to it."""

    READS = frozenset({"tolist", "numpy", "cpu", "item", "__array__", "__iter__"})
    OPS = frozenset(
        {"_local_scalar_dense", "is_nonzero", "nonzero", "masked_select", "equal", "_unique2"}
        | {"repeat_interleave", "bincount", "lift_fresh"}  # the last makes a tensor of host data
    )

    def __init__(self, processor):
        self.processor, self.by_step = processor, []

    def __call__(self, input_ids, scores):
        self.by_step.append(seen := [])

        class Functions(TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                seen.extend({getattr(func, "__name__", "")} & Crossings.READS)
                return func(*args, **kwargs or {})

        class Ops(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                name = func.overloadpacket.__name__
                seen.extend({name} & Crossings.OPS)
                if name in ("index", "index_put", "index_put_"):
                    seen.extend("mask" for x in args[1] if x is not None and x.dtype == torch.bool)
                return func(*args, **kwargs or {})

        with Functions(), Ops():
            return self.processor(input_ids, scores)


@pytest.fixture
def unread_mask(monkeypatch):
    """On a GPU the padding is checked on a copy, once that has arrived."""
    monkeypatch.setattr(PendingCheck, "run", lambda *_, **__: None)


def crossings(processor, **options):
    options["max_new_tokens"] = getattr(processor, "max_new_tokens", 4)
    for _ in range(2):  # the first call chooses a backend
        generate(watch := Crossings(processor), encode(), **options)
    return watch.by_step


@SAMPLING
@pytest.mark.parametrize("name", STEERERS)
@pytest.mark.usefixtures("unread_mask")
def test_a_step_neither_reads_nor_uploads(name, do_sample):
    by_step = crossings(STEERERS[name](), do_sample=do_sample)
    assert len(by_step) > 1
    assert not any(by_step)


@pytest.mark.usefixtures("unread_mask")
def test_with_a_phrase_a_step_reads_once():
    by_step = crossings(tiny.processor(after="Label:", budget=3))
    assert by_step == [["tolist"]] * len(by_step)


@pytest.mark.parametrize(
    "cross",
    [
        lambda x: bool(x.any()),
        lambda x: x[x > 0],
        lambda x: x[:, [0]],
        lambda x: x.new_tensor([1]),
        lambda x: x.numpy(force=True),
    ],
)
def test_crossings_are_seen(cross):
    (watch := Crossings(lambda _, scores: cross(scores)))(None, torch.ones(2, 2))
    assert watch.by_step[0]


@pytest.mark.skipif(tiny.DEVICE != "cuda", reason="needs a GPU")
@SAMPLING
@pytest.mark.parametrize("name", STEERERS)
def test_cuda_sees_no_synchronisation(name, do_sample):
    processor = STEERERS[name]()

    def strictly(input_ids, scores):
        with ExitStack() as stack:
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
            torch.cuda.set_sync_debug_mode("error")
            return processor(input_ids, scores)

    options = {"do_sample": do_sample, "max_new_tokens": getattr(processor, "max_new_tokens", 4)}
    expected = generate(processor, encode(), **options)
    assert generate(strictly, encode(), **options).equal(expected)


def lines_run(processor, texts, **options):
    """How many of the package's lines each step runs."""
    counts = []

    def trace(frame, event, _):
        if frame.f_code.co_filename.startswith(str(ROOT / "semkernel")):
            counts[-1] += event == "line"
            return trace
        return None

    def counted(input_ids, scores):
        counts.append(0)
        with ExitStack() as stack:
            stack.callback(sys.settrace, sys.gettrace())
            sys.settrace(trace)
            return processor(input_ids, scores)

    options.setdefault("max_new_tokens", getattr(processor, "max_new_tokens", 4))
    generate(processor, encode(texts), **options)
    generate(counted, encode(texts), **options)
    return counts


@pytest.mark.usefixtures("unread_mask")
@pytest.mark.parametrize("name", [*STEERERS, "budget"])
def test_more_rows_run_no_more_python(name):
    processor = STEERERS.get(name, lambda: tiny.processor(after="Label:", budget=3))()
    assert lines_run(processor, TEXTS * 20) == lines_run(processor, TEXTS)


@pytest.mark.parametrize("budget", [None, 80])
def test_a_late_step_runs_the_same_python_and_touches_no_older_token(budget):
    processor = tiny.processor(after="Label:", budget=budget)
    options = {"min_new_tokens": 80, "max_new_tokens": 80}
    lines = lines_run(processor, TEXTS, **options)
    assert len(set(lines[2:63] + lines[64:])) == 1  # every 64th tidies up

    def with_the_past_spoilt(input_ids, scores):
        spoilt = torch.randint_like(input_ids, 400)
        return processor(torch.cat([spoilt[:, :-1], input_ids[:, -1:]], 1), scores)

    say = {"first": tiny.scripted(encode(), [" joy" * 9 + " Label:"]), "max_new_tokens": 30}
    expected = generate(processor, encode(), **say)
    assert generate(with_the_past_spoilt, encode(), **say).equal(expected)

"""What a step does, counted and not timed."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.generation import tiny
from tests.generation.test_fields import PLAIN, fields_for
from tests.generation.test_monitor import monitor_for
from tests.generation.tiny import TEXTS, encode, generate

PROCESSORS = {
    "labels": tiny.processor,
    "budget": lambda: tiny.processor(after="Label:", budget=3),
    "fields": lambda: fields_for(PLAIN),
    "monitor": monitor_for,
}


def operators_by_step(processor, texts):
    """How many of torch's operators each step runs. On a GPU each may be a launch."""
    counts = []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            counts[-1] += 1
            return func(*args, **kwargs or {})

    def counted(input_ids, scores):
        counts.append(0)
        with Counting():
            return processor(input_ids, scores)

    options = {"max_new_tokens": getattr(processor, "max_new_tokens", 4)}
    generate(processor, encode(texts), **options)  # the first call chooses a backend and a route
    generate(counted, encode(texts), **options)
    return counts


@pytest.mark.parametrize("name", PROCESSORS)
def test_more_rows_run_no_more_operators_unless_a_step_looks_ahead(name):
    processor = PROCESSORS[name]()
    few, many = (operators_by_step(processor, TEXTS * n) for n in (1, 20))
    plain = [(a, b) for a, b in zip(few, many, strict=True) if a < 200]
    assert plain
    assert all(a == b for a, b in plain)


@pytest.mark.parametrize("budget", [None, 80])
def test_a_step_that_reasons_reads_only_the_newest_token(budget):
    processor = tiny.processor(after="Label:", budget=budget)
    start = encode().input_ids.shape[1]

    def with_the_past_spoilt(input_ids, scores):
        if start < input_ids.shape[1] < start + 9:
            input_ids = torch.cat([torch.randint_like(input_ids, 400)[:, 1:], input_ids[:, -1:]], 1)
        return processor(input_ids, scores)

    say = {"first": tiny.scripted(encode(), [" joy" * 9 + " Label:"]), "max_new_tokens": 30}
    expected = generate(processor, encode(), **say)
    assert generate(with_the_past_spoilt, encode(), **say).equal(expected)

"""Timing contenders in turns, so that a slow spell of the machine hits them all."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch


def seconds(work: Callable[..., object], *arguments: Any) -> float:
    start = time.perf_counter()
    work(*arguments)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def in_turns(
    contenders: Mapping[str, Callable[[Any], object]], inputs: Iterable[Any]
) -> dict[str, float]:
    """Gives each contender's median seconds. Each gets every input, and the first is a warm-up."""
    turns = [[seconds(each, given) for each in contenders.values()] for given in inputs]
    return dict(zip(contenders, map(statistics.median, zip(*turns[1:], strict=True)), strict=True))

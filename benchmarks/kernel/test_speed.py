"""The timings, as a pytest-benchmark suite. `python -m benchmarks.kernel` runs it."""

import dataclasses
import itertools
import math
import time
from collections.abc import Callable

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture

from benchmarks.kernel import contenders
from benchmarks.kernel.cases import Case, make_inputs
from benchmarks.memory import peak_extra_bytes

_ROUND_SECONDS = 0.01


@dataclasses.dataclass
class Round:
    run: Callable[[], None]
    n_calls: int
    extra_bytes: int | None


class Arena:
    """One case's inputs and contenders, checked to agree."""

    def __init__(self, case: Case, device: str, compile_all: bool) -> None:
        self.case, self.device = case, device
        inputs = make_inputs(case, device)
        built = contenders.build(case, inputs)
        self.contenders = {n: built[n] for n in contenders.names(case, device, compile_all)}
        contenders.check_agreement(case, inputs, self.contenders)
        self.logits_bytes, self._pool_size = inputs.pool[0].nbytes, len(inputs.pool)
        self._batches = itertools.cycle(inputs.pool)
        self._rounds: dict[tuple[str, str], Round] = {}

    def round_of(self, name: str, mode: str) -> Round:
        if (name, mode) not in self._rounds:
            self._rounds[name, mode] = self._prepare(self.contenders[name], mode)
        return self._rounds[name, mode]

    def _prepare(self, contender: contenders.Contender, mode: str) -> Round:
        def call(n_calls: int = 1) -> None:
            for logits in itertools.islice(self._batches, n_calls):
                contender(logits)

        self._timed(call)
        extra_bytes = peak_extra_bytes(call, self.device)
        n_calls = math.ceil(_ROUND_SECONDS / self._timed(call))
        if mode == "eager":
            return Round(lambda: self._timed(lambda: call(n_calls)), n_calls, extra_bytes)
        n_calls = max(n_calls, self._pool_size)  # a replay reads the same batches each time
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            call(n_calls)
        return Round(lambda: self._timed(graph.replay), n_calls, extra_bytes)

    def _timed(self, work: Callable[[], None]) -> float:
        start = time.perf_counter()
        work()
        if self.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start


_arenas: dict[Case, Arena] = {}  # the current one only


def test_speed(
    benchmark: BenchmarkFixture, pytestconfig: pytest.Config, case: Case, name: str, mode: str
) -> None:
    if case not in _arenas:
        _arenas.clear()
        _arenas[case] = Arena(case, pytestconfig.option.device, pytestconfig.option.compile_all)
    timed = _arenas[case].round_of(name, mode)
    benchmark.group = f"{case.name} {mode}"
    benchmark.extra_info = {
        "case": dataclasses.asdict(case),
        "contender": name,
        "mode": mode,
        "calls_per_round": timed.n_calls,
        "logits_bytes": _arenas[case].logits_bytes,
        "extra_bytes": timed.extra_bytes,
    }
    benchmark.pedantic(timed.run, rounds=3 if timed.n_calls > 1 else 2)

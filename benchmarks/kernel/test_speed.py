"""The timings, as a pytest-benchmark suite. `python -m benchmarks.kernel` runs it."""

import dataclasses

import pytest
from pytest_benchmark.fixture import BenchmarkFixture

from benchmarks.kernel import contenders
from benchmarks.kernel.arena import Arena
from benchmarks.kernel.cases import Case

_arenas: dict[Case, Arena] = {}  # the current one only


def test_speed(
    benchmark: BenchmarkFixture, pytestconfig: pytest.Config, case: Case, name: str, mode: str
) -> None:
    if case not in _arenas:
        _arenas.clear()
        device, compile_all = pytestconfig.option.device, pytestconfig.option.compile_all
        _arenas[case] = Arena(case, device, contenders.names(case, device, compile_all))
    timed = _arenas[case].round_of(name, mode)
    benchmark.group = f"{case.name} {mode}"
    benchmark.extra_info = {
        "case": dataclasses.asdict(case),
        "contender": name,
        "mode": mode,
        "calls_per_round": timed.n_calls,
        "logits_bytes": _arenas[case].inputs.pool[0].nbytes,
        "extra_bytes": timed.extra_bytes,
    }
    benchmark.pedantic(timed.run, rounds=3 if timed.n_calls > 1 else 2)

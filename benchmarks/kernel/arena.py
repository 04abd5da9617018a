"""One case's contenders, each as a round of calls that is long enough to time."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable

import torch

from benchmarks.kernel import contenders
from benchmarks.kernel.cases import Case, make_inputs
from benchmarks.memory import peak_extra_bytes
from benchmarks.timing import seconds

_ROUND_SECONDS = 0.01


@dataclasses.dataclass
class Round:
    run: Callable[[], float]  # gives its seconds
    n_calls: int
    extra_bytes: int | None


class Arena:
    """One case's inputs and contenders, checked to agree."""

    def __init__(self, case: Case, device: str, names: Iterable[str]) -> None:
        self.case, self.device = case, device
        self.inputs = inputs = make_inputs(case, device)
        built = contenders.build(case, inputs)
        self.contenders = {name: built[name] for name in names}
        contenders.check_agreement(inputs.pool[0], case, built, list(self.contenders))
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

        seconds(call)
        extra_bytes = peak_extra_bytes(call, self.device)
        n_calls = math.ceil(_ROUND_SECONDS / seconds(call))
        if mode == "eager":
            return Round(lambda: seconds(call, n_calls), n_calls, extra_bytes)
        n_calls = max(n_calls, len(self.inputs.pool))  # a replay reads the same batches each time
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            call(n_calls)
        return Round(lambda: seconds(graph.replay), n_calls, extra_bytes)

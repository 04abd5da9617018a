"""`LinearSemanticSoftmax` against the whole head followed by the prepared form, at tau 0.8."""

import functools
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import semkernel as sk
from benchmarks import machine
from benchmarks.kernel.cases import REAL_MODEL, TAU, Case

BATCHES = (1, 8, 32, 256)
EMOTIONS = """admiration amusement anger annoyance approval caring confusion curiosity desire
disappointment disapproval disgust embarrassment excitement fear gratitude grief joy love nervous
optimism pride realization relief remorse sadness surprise neutral"""


def real_head() -> tuple[Tensor, list[int]]:
    model = AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(REAL_MODEL)
    return model.lm_head.weight.detach(), [tokenizer.encode(f" {w}")[0] for w in EMOTIONS.split()]


def large_head() -> tuple[Tensor, list[int]]:
    """At the default sizes. Tokens come in clusters of 8, so each label has 7 neighbours."""
    clusters = torch.randn(Case.vocab // 8, 8, Case.dim).mul_(0.3)
    clusters += torch.randn(len(clusters), 1, Case.dim)
    return clusters.flatten(0, 1).div_(Case.dim**0.5), list(range(0, 8 * Case.labels, 8))


def seconds(call: Callable[[], object], n_calls: int) -> float:
    start = time.perf_counter()
    for _ in range(n_calls):
        call()
    return (time.perf_counter() - start) / n_calls


def speed_ups(name: str, embeddings: Tensor, ids: list[int]) -> list[list[str]]:
    layer = sk.LinearSemanticSoftmax(embeddings, ids, tau=TAU)
    prepared = sk.SemanticSoftmax(embeddings, ids, k=None, tau=TAU)

    def whole(hidden: Tensor) -> Tensor:
        return prepared(torch.nn.functional.linear(hidden, embeddings))

    warm, cold = [], []
    for batch in BATCHES:
        hidden = torch.randn(batch, embeddings.shape[1])
        torch.testing.assert_close(layer(hidden), whole(hidden), atol=1e-4, rtol=0)
        ours, theirs = functools.partial(layer, hidden), functools.partial(whole, hidden)
        # The head has just emptied the caches for the first call, as a model would.
        turns = [(seconds(theirs, 1), seconds(ours, 1), seconds(ours, 50)) for _ in range(7)]
        slow, first, later = map(statistics.median, zip(*turns, strict=True))
        warm.append(f"{slow / later:,.0f}×")
        cold.append(f"{slow / first:,.0f}×")
    kept = f"{len(layer.token_ids)} of {len(embeddings):,}"
    return [[name, kept, "warm", *warm], [name, kept, "cold", *cold]]


if __name__ == "__main__":
    torch.manual_seed(0)
    rows = speed_ups("d 2,048", *large_head()) + speed_ups("SmolLM2-135M", *real_head())
    print(machine.describe()["hardware"], "\n")
    print(machine.markdown_table(["head", "rows kept", "caches", *map(str, BATCHES)], rows))

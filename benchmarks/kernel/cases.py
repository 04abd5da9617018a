"""The shapes that are swept, one dimension at a time, and their inputs."""

import functools
import math
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

TAU = 0.8
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HARD_ROWS = ("random", "ascending", "descending", "constant", "mostly -inf")
# Rotating over more than the last cache holds keeps every read cold.
_POOL_BYTES = 256 << 20
# Rows to one prompt differ little. With this much of its own in each, 256 rows have about 170
# distinct tokens in their top 50 and 2,500 in their top 1,000, as 256 GoEmotions texts do.
_ROW_NOISE = 0.125


@dataclass(frozen=True)
class Case:
    sweep: str = "batch"  # the field that differs from the default
    batch: int = 256
    vocab: int = 151_936
    dim: int = 2048
    k: int = 50
    labels: int = 28
    dtype: str = "float32"
    rows: str = "shared"
    table: str = "cosines"  # or "dense", as the default method's is, with its temperature of 2

    @property
    def name(self) -> str:
        return "dense " * (self.table == "dense") + f"{self.sweep} {getattr(self, self.sweep)}"


def _vary(base: Case, **values_of: tuple[int | str, ...]) -> list[Case]:
    return [
        replace(base, sweep=field, **{field: value})
        for field, values in values_of.items()
        for value in values
    ]


DENSE = Case(k=200, labels=150, table="dense")
_OFFLINE = _vary(
    Case(),
    batch=(1, 8, 32, 256, 1024),
    vocab=(32_000, 65_536, 262_144),
    k=(200, 1000),
    labels=(2, 100, 1000),
    dtype=("bfloat16", "float16"),
    rows=HARD_ROWS,
) + _vary(DENSE, batch=(1, 32, 256), labels=(28,), dtype=("bfloat16",), rows=("random",))
SUITES = {
    "full": [*_OFFLINE, Case("rows", vocab=49_152, dim=576, rows="real")],
    "offline": _OFFLINE,
    "headline": [*_vary(Case(), batch=(1, 32, 256), dtype=("bfloat16",)), DENSE],
    "tiny": _vary(Case(batch=2, vocab=2000, dim=32), k=(20,), rows=("constant",))
    + _vary(replace(DENSE, batch=2, vocab=2000, dim=32), k=(20,)),
}


@dataclass
class Inputs:
    pool: list[Tensor]  # batches of logits
    embeddings: Tensor
    label_ids: Tensor


@torch.no_grad()
def make_inputs(case: Case, device: str) -> Inputs:
    torch.manual_seed(0)
    dtype = getattr(torch, case.dtype)
    if case.rows == "real":
        logits, embeddings, label_ids = (x.to(device) for x in _from_a_real_model(case))
    else:
        logits, label_ids = _rows(case, device), torch.arange(case.labels, device=device)
        embeddings = _clustered_embeddings(case.vocab, case.dim, device)
    logits = logits.to(dtype)
    n_batches = min(max(2, math.ceil(_POOL_BYTES / logits.nbytes)), 512)
    if case.rows in ("shared", "random"):
        pool = [_rows(case, device).to(dtype) for _ in range(n_batches)]
    else:
        pool = [logits.roll(i, 0) for i in range(n_batches)]
    return Inputs(pool, embeddings.to(dtype), label_ids)


def _rows(case: Case, device: str) -> Tensor:
    rows = torch.randn(case.batch, case.vocab, device=device).mul_(3)
    ramp = torch.linspace(-12, 12, case.vocab, device=device)
    match case.rows:
        case "shared":
            return rows.mul_(_ROW_NOISE).add_(torch.randn(case.vocab, device=device), alpha=3)
        case "ascending":
            return rows.copy_(ramp)
        case "descending":
            return rows.copy_(-ramp)
        case "constant":
            return rows.fill_(1)
        case "mostly -inf":
            return rows.masked_fill_(torch.rand_like(rows) < 0.99, -math.inf)
    return rows


@functools.lru_cache(maxsize=1)
def _clustered_embeddings(vocab: int, dim: int, device: str) -> Tensor:
    """Cosines of 0.92 within each of 32 clusters. With plain noise nobody would vote."""
    embeddings = torch.randn(vocab, dim, device=device).mul_(0.3)
    for cluster, centre in enumerate(torch.randn(32, dim, device=device)):
        embeddings[cluster::32] += centre
    return embeddings


def _from_a_real_model(case: Case) -> tuple[Tensor, Tensor, Tensor]:
    """The logits along a text, and as labels the tokens that most often come out on top."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)
    text = " ".join((Path(__file__).parents[2] / "LICENSE").read_text().split())
    ids = AutoTokenizer.from_pretrained(REAL_MODEL)(text, return_tensors="pt").input_ids
    logits = model(ids[:, : case.batch]).logits[0]
    label_ids = logits.topk(case.k).indices.flatten().bincount().topk(case.labels).indices
    return logits, model.lm_head.weight.detach(), label_ids

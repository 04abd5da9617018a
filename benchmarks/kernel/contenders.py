"""What is timed: our public calls, the PyTorch that they replace, and one plain read."""

import functools
from collections.abc import Callable
from importlib.util import find_spec

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

import semkernel as sk
from benchmarks.kernel.cases import TAU, Case, Inputs

Contender = Callable[[Tensor], object]
BACKENDS = {"cpu": ("cpu",), "cuda": ("triton", "cuda")}
FORMS = ("prepared", "vote", "fused")


def naive(logits: Tensor, embeddings: Tensor, label_ids: Tensor, k: int) -> Tensor:
    p, tokens = logits.softmax(-1, dtype=torch.float32).topk(k)  # writes and rereads [B, V]
    voters = normalize(embeddings[tokens].float(), dim=-1)  # and [B, K, d], twice
    weights = (voters @ normalize(embeddings[label_ids].float(), dim=-1).T - TAU).relu()
    votes = (p[..., None] * weights).sum(1)
    return votes / votes.sum(-1, keepdim=True)


def best_pytorch(logits: Tensor, table: Tensor, k: int) -> Tensor:
    top, tokens = logits.topk(k, sorted=False)
    votes = (top.softmax(-1, dtype=torch.float32)[:, None] @ table[tokens])[:, 0]
    return votes / votes.sum(-1, keepdim=True)


def with_unique(logits: Tensor, embeddings: Tensor, label_ids: Tensor, k: int) -> Tensor:
    """The fused form's rival: no table, and one product for the distinct tokens."""
    top, tokens = logits.topk(k, sorted=False)
    distinct, places = tokens.unique(return_inverse=True)
    voters, labels = (normalize(embeddings[ids].float(), dim=-1) for ids in (distinct, label_ids))
    weights, p = (voters @ labels.T - TAU).relu(), top.softmax(-1, dtype=torch.float32)
    votes = embedding_bag(places, weights, per_sample_weights=p, mode="sum")
    return votes / votes.sum(-1, keepdim=True)


def modes(name: str, device: str) -> tuple[str, ...]:
    """`unique` waits for the GPU, and so cannot be captured."""
    return ("graph", "eager") if device == "cuda" and name != "unique" else ("eager",)


def names(case: Case, device: str, compile_all: bool) -> list[str]:
    found = ["naive", "unique", "best PyTorch", "topk", "sum", "amax"]
    if compile_all or case.sweep == "batch":  # each shape takes a compilation of its own
        found.append("compiled")
    if device == "cuda" and find_spec("flashinfer"):
        found.append("FlashInfer topk")
    if device == "cuda" and case.sweep == "batch":  # it follows the way that it is called
        found += ["prepared auto", "fused auto"]
    return found + [f"{form} {backend}" for backend in BACKENDS[device] for form in FORMS]


def build(case: Case, inputs: Inputs) -> dict[str, Contender]:
    embeddings, ids, k = inputs.embeddings, inputs.label_ids, case.k
    labels = normalize(embeddings[ids].float(), dim=-1)
    blocks = embeddings.split(8192)
    table = torch.cat([(normalize(x.float(), dim=-1) @ labels.T - TAU).relu() for x in blocks])
    torch.compiler.reset()
    compiled = torch.compile(naive, dynamic=False, fullgraph=True)
    contenders: dict[str, Contender] = {
        "naive": lambda z: naive(z, embeddings, ids, k),
        "compiled": lambda z: compiled(z, embeddings, ids, k),
        "unique": lambda z: with_unique(z, embeddings, ids, k),
        "best PyTorch": lambda z: best_pytorch(z, table, k),
        "topk": lambda z: z.topk(k, sorted=False),
        "FlashInfer topk": lambda z: __import__("flashinfer").top_k(z, k),
        # Half types are read as float32, or the floor would pay for converting them.
        "sum": lambda z: z.view(torch.float32).sum(),
        "amax": lambda z: z.view(torch.float32).amax(),
    }
    for backend in (*BACKENDS["cuda"], "auto") if embeddings.is_cuda else BACKENDS["cpu"]:
        prepared = sk.SemanticSoftmax(embeddings, ids, k=k, tau=TAU, backend=backend)
        contenders[f"prepared {backend}"] = prepared
        contenders[f"vote {backend}"] = prepared.vote
        contenders[f"fused {backend}"] = functools.partial(
            sk.semantic_softmax,
            output_embeddings=embeddings,
            label_token_ids=ids,
            k=k,
            tau=TAU,
            backend=backend,
        )
    return contenders


def check_agreement(case: Case, inputs: Inputs, contenders: dict[str, Contender]) -> None:
    logits = inputs.pool[0]
    expected = sk.semantic_softmax(
        logits, inputs.embeddings, inputs.label_ids, k=case.k, tau=TAU, backend="torch"
    )
    # The baselines break ties as they like, and give NaN where nobody votes.
    top = logits.topk(case.k + 1).values
    settled = (top[:, -2] > top[:, -1]) & contenders["best PyTorch"](logits).isfinite().all(-1)
    assert settled.any() or case.rows == "constant"
    for name, contender in contenders.items():
        if name in ("naive", "compiled", "unique", "best PyTorch"):
            probs, wanted = contender(logits)[settled], expected[settled]
        elif name.startswith(FORMS):
            result = contender(logits)
            probs, wanted = getattr(result, "probs", result), expected
        else:
            continue
        torch.testing.assert_close(probs, wanted, atol=2e-4, rtol=0, msg=f"{name} disagrees")

"""What is timed: our public calls, the PyTorch that they replace, and one plain read."""

import copy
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


def naive_with_table(logits: Tensor, table: Tensor, k: int, temperature: float) -> Tensor:
    p, tokens = (logits / temperature).softmax(-1, dtype=torch.float32).topk(k)
    votes = (p[..., None] * table[tokens]).sum(1)
    return votes / votes.sum(-1, keepdim=True)


def best_pytorch(logits: Tensor, table: Tensor, k: int, temperature: float) -> Tensor:
    top, tokens = logits.topk(k, sorted=False)
    p = (top if temperature == 1 else top / temperature).softmax(-1, dtype=torch.float32)
    votes = embedding_bag(tokens, table, per_sample_weights=p, mode="sum")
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


def forms(case: Case) -> tuple[str, ...]:
    return FORMS[:2] if case.table == "dense" else FORMS


def names(case: Case, device: str, compile_all: bool) -> list[str]:
    found = ["naive", "best PyTorch", "topk", "sum", "amax", *["unique"] * (case.table != "dense")]
    if compile_all or case.sweep == "batch":  # each shape takes a compilation of its own
        found.append("compiled")
    if device == "cuda" and find_spec("flashinfer"):
        found.append("FlashInfer topk")
    if device == "cuda" and case.sweep == "batch":  # it follows the way that it is called
        found += [f"{form} auto" for form in forms(case) if form != "vote"]
    return found + [f"{form} {backend}" for backend in BACKENDS[device] for form in forms(case)]


def build(case: Case, inputs: Inputs) -> dict[str, Contender]:
    embeddings, ids, k = inputs.embeddings, inputs.label_ids, case.k
    if case.table == "dense":
        table, temperature = torch.rand(case.vocab, case.labels, device=ids.device) ** 5, 2.0
        plain = functools.partial(naive_with_table, table=table, k=k, temperature=temperature)
        prepare = functools.partial(sk.SemanticSoftmax.from_weights, table, temperature=temperature)
    else:
        labels, blocks = normalize(embeddings[ids].float(), dim=-1), embeddings.split(8192)
        table = torch.cat([(normalize(x.float(), dim=-1) @ labels.T - TAU).relu() for x in blocks])
        plain, temperature = functools.partial(naive, embeddings=embeddings, label_ids=ids, k=k), 1
        prepare = functools.partial(sk.SemanticSoftmax, embeddings, ids, tau=TAU)
    torch.compiler.reset()
    contenders: dict[str, Contender] = {
        "naive": plain,
        "compiled": torch.compile(plain, dynamic=False, fullgraph=True),
        "unique": lambda z: with_unique(z, embeddings, ids, k),
        "best PyTorch": lambda z: best_pytorch(z, table, k, temperature),
        "topk": lambda z: z.topk(k, sorted=False),
        "FlashInfer topk": lambda z: __import__("flashinfer").top_k(z, k),
        # Half types are read as float32, or the floor would pay for converting them.
        "sum": lambda z: _as_float32(z).sum(),
        "amax": lambda z: _as_float32(z).amax(),
    }
    prepared = prepare(k=k)
    for backend in *BACKENDS[ids.device.type], "auto", "torch":
        module = contenders[f"prepared {backend}"] = copy.copy(prepared)
        module.backend, contenders[f"vote {backend}"] = backend, module.vote
        contenders[f"fused {backend}"] = functools.partial(
            sk.semantic_softmax,
            output_embeddings=embeddings,
            label_token_ids=ids,
            k=k,
            tau=TAU,
            backend=backend,
        )
    return contenders


def _as_float32(logits: Tensor) -> Tensor:
    return logits.view(-1)[: logits.numel() // 2 * 2].view(torch.float32)


def check_agreement(
    logits: Tensor, case: Case, built: dict[str, Contender], names: list[str]
) -> None:
    expected, contenders = built["prepared torch"](logits), {name: built[name] for name in names}
    # The baselines break ties as they like, and give NaN where nobody votes.
    top = logits.topk(case.k + 1).values
    settled = (top[:, -2] > top[:, -1]) & built["best PyTorch"](logits).isfinite().all(-1)
    assert settled.any() or case.rows == "constant" or logits.element_size() < 4  # which tie
    for name, contender in contenders.items():
        if name in ("naive", "compiled", "unique", "best PyTorch"):
            probs, wanted = contender(logits)[settled], expected[settled]
        elif name.startswith(FORMS):
            result = contender(logits)
            probs, wanted = getattr(result, "probs", result), expected
        else:
            continue
        torch.testing.assert_close(probs, wanted, atol=2e-4, rtol=0, msg=f"{name} disagrees")

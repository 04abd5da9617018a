"""Which backends work on this machine, and why the others do not."""

import platform
from collections.abc import Iterator, Sequence
from importlib import metadata
from typing import Any, NamedTuple

import torch

import semkernel
from semkernel import backends, reference
from semkernel.backends import cuda
from semkernel.backends.cpu import CpuBackend
from semkernel.errors import BackendError, WrongResultError
from semkernel.head import SemanticSoftmax, Vote
from semkernel.ops import semantic_softmax

TOLERANCE = 1e-4


class Finding(NamedTuple):
    backend: str
    status: str  # "works", "unavailable" or "wrong"
    detail: str


def versions() -> dict[str, str]:
    found = {"semkernel": semkernel.__version__, "python": platform.python_version()}
    for package in ("torch", "triton", "transformers"):
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            found[package] = "not installed"
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "none"
    return found | {"CPU": torch.backends.cpu.get_cpu_capability(), "GPU": gpu}


def examine(backend: str) -> Finding:
    """Build the backend if need be, and compare every form with the reference."""
    on_gpu = backend != "cpu" and torch.cuda.is_available()
    if backend in ("triton", "cuda") and not on_gpu:
        return Finding(backend, "unavailable", "torch sees no GPU")
    device = f"cuda:{torch.cuda.current_device()}" if on_gpu else "cpu"
    try:
        error = torch.stack(list(_errors(backend, device))).max().item()
    except WrongResultError as cause:
        return Finding(backend, "wrong", str(cause).partition(";")[0])
    except Exception as cause:  # compilers raise many unrelated types
        return Finding(backend, "unavailable", str(cause))
    status = "works" if error <= TOLERANCE else "wrong"
    detail = f"within {error:.0e} of the reference"
    if isinstance(loaded := backends.load(backend, torch.device(device)), CpuBackend):
        detail += f", with its {loaded.isa} path"
    return Finding(backend, status, detail)


def build(architectures: Sequence[str]) -> Iterator[str]:
    """Fill the cache, for the GPUs named (such as "9.0") or else for those present."""
    capabilities = {_capability(name) for name in architectures} or {
        torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())
    }
    backends.load("cpu", torch.device("cpu"))
    yield "cpu"
    for major, minor in sorted(capabilities):
        cuda.library_for(major, minor)
        yield f"cuda for {major}.{minor}"


def _capability(name: str) -> tuple[int, int]:
    digits = name.removeprefix("sm_").replace(".", "")
    if not (digits.isdecimal() and len(digits) in (2, 3)):
        raise BackendError(f"an architecture is written as 9.0 or sm_90, got {name!r}")
    return int(digits[:-1]), int(digits[-1])


def _errors(backend: str, device: str) -> Iterator[torch.Tensor]:
    rng = torch.Generator().manual_seed(0)
    # Odd sizes reach the ragged edges; between them, these shapes reach every kernel.
    shapes = [
        (3, 5003, 50, 5, torch.float32),
        (100, 2000, 200, 40, torch.bfloat16),
        (150, 2000, 200, 40, torch.float32),
    ]
    for batch, vocab, k, n_labels, dtype in shapes:
        logits = torch.randn(batch, vocab, generator=rng).to(dtype)
        embeddings = (torch.randn(vocab, 72, generator=rng) + 1).to(dtype)
        ids = list(range(n_labels))
        options: dict[str, Any] = {"k": k, "temperature": 2.0, "backend": backend}
        weights = reference.semantic_weights(embeddings.double(), ids, tau=0.3)
        expected = _vote_of(logits.double() / 2, weights, k)
        logits, embeddings = logits.to(device), embeddings.to(device)
        forms = [
            SemanticSoftmax(embeddings, ids, tau=0.3, **options),
            SemanticSoftmax.from_weights(weights.to(device), **options),
        ]
        for _ in range(2):  # a repeated call is launched in another way
            fused = semantic_softmax(logits, embeddings, ids, tau=0.3, **options)
            pairs = [(each, expected.probs) for each in (fused, forms[0](logits))]
            pairs += [pair for x in forms for pair in zip(x.vote(logits), expected, strict=True)]
            yield from ((found.cpu() - wanted).abs().max() for found, wanted in pairs)


def _vote_of(logits: torch.Tensor, weights: torch.Tensor, k: int) -> Vote:
    """Computes a `Vote` by the equations, for rows in which somebody votes."""
    top = logits.argsort(descending=True, stable=True)[:, :k]
    votes = (logits.softmax(-1).gather(1, top)[:, None] @ weights[top])[:, 0]
    return Vote(votes / votes.sum(-1, keepdim=True), votes.sum(-1).log(), logits.logsumexp(-1))

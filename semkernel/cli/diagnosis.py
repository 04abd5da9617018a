"""Which backends work on this machine, and why the others do not."""

import itertools
import platform
from collections.abc import Iterator, Sequence
from importlib import metadata
from typing import NamedTuple

import torch

import semkernel
from semkernel import backends, reference
from semkernel.backends import cuda
from semkernel.backends.cpu import CpuBackend
from semkernel.errors import BackendError
from semkernel.head import SemanticSoftmax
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
    """Build the backend if need be, and compare both forms with the reference."""
    on_gpu = backend != "cpu" and torch.cuda.is_available()
    if backend in ("triton", "cuda") and not on_gpu:
        return Finding(backend, "unavailable", "torch sees no GPU")
    device = f"cuda:{torch.cuda.current_device()}" if on_gpu else "cpu"
    try:
        error = torch.stack(list(_errors(backend, device))).max().item()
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
    for (batch, vocab, k, n_labels, dtype), fused in itertools.product(shapes, (True, False)):
        logits = torch.randn(batch, vocab, generator=rng).to(device, dtype)
        embeddings = (torch.randn(vocab, 72, generator=rng) + 1).to(device, dtype)
        ids = list(range(n_labels))
        if fused:
            probs = semantic_softmax(logits, embeddings, ids, k=k, tau=0.3, backend=backend)
        else:
            prepared = SemanticSoftmax(embeddings, ids, k=k, tau=0.3, backend=backend)
            probs = prepared.vote(logits).probs
        wide = logits.cpu().double(), embeddings.cpu().double()
        yield (probs.cpu() - reference.semantic_softmax(*wide, ids, k=k, tau=0.3)).abs().max()

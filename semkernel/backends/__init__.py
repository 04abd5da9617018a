"""The four backends, and the choice among them. Each is loaded, or built, on first use."""

import functools
import warnings
from collections.abc import Callable, Iterator
from importlib import import_module
from importlib.util import find_spec
from typing import Generic, NamedTuple, TypeVar

import torch

from semkernel.backends.base import Backend
from semkernel.errors import BackendError, SemkernelWarning

NAMES = ("triton", "cuda", "cpu", "torch")
_PREFERENCE = {"cuda": ("triton", "cuda", "torch"), "cpu": ("cpu", "torch")}

Returned = TypeVar("Returned")

_failed: set[str] = set()  # backends that "auto" has warned of and no longer tries


class Outcome(NamedTuple, Generic[Returned]):
    backend: str  # never "auto"
    result: Returned


@functools.cache
def load(name: str, device: torch.device) -> Backend:
    """Import or build a backend for `device`, or raise the reason why not."""
    if name == "torch":
        return import_module("semkernel.backends.pytorch")
    if name == "triton":
        if find_spec("triton") is None:
            raise BackendError("Triton is not installed")
        return import_module("semkernel.backends.triton")
    if device.type != name:
        raise ValueError(f"backend={name!r} cannot take tensors on device {device}")
    backend: Backend = import_module(f"semkernel.backends.{name}").load(device)
    return backend


def run(
    name: str,
    device: torch.device,
    vocab: int,
    k: int,
    n_labels: int,
    call: Callable[[Backend], Returned],
) -> Outcome[Returned]:
    """Give `call` the backend that `name` stands for."""
    if name != "auto":
        backend = load(name, device)
        if reason := backend.unsupported_reason(device, vocab, k, n_labels):
            raise ValueError(f"backend={name!r} {reason}")
        return Outcome(name, call(backend))

    for candidate in _native_candidates(device):
        try:
            backend = load(candidate, device)
            if not backend.unsupported_reason(device, vocab, k, n_labels):
                return Outcome(candidate, call(backend))
        except (torch.OutOfMemoryError, torch.AcceleratorError, MemoryError):
            raise  # not this backend's fault, and the next would fare no better
        except Exception as error:  # Triton's compiler raises many unrelated types
            _give_up_on(candidate, device, error)
    return Outcome("torch", call(load("torch", device)))


def _native_candidates(device: torch.device) -> Iterator[str]:
    return (name for name in _PREFERENCE.get(device.type, ())[:-1] if name not in _failed)


def _give_up_on(name: str, device: torch.device, error: Exception) -> None:
    _failed.add(name)
    successor = next(_native_candidates(device), "torch")
    warnings.warn(
        f"semkernel cannot use its {name!r} backend and falls back to {successor!r}: {error}",
        SemkernelWarning,
        stacklevel=2,
    )

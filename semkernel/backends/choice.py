"""Which backend answers the calls of one shape, and what happens when it fails."""

import functools
import warnings
from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

from semkernel import backends
from semkernel.backends import cuda, proof, sharing
from semkernel.backends.base import Launcher, Operands, Result, Shape, allocator_of
from semkernel.errors import BackendError, InputError, SemkernelWarning

# Called eagerly on an H200 at commit fc6f5d8, the CUDA backend was the faster up to about here: for
# the logits, and for the fused form's product, which is that of batch 32 at the default sizes.
_LAUNCH_BOUND_BYTES = 64 << 20
_LAUNCH_BOUND_WORK = 32 * 50 * 2048

# What "auto" has warned of, and no longer tries.
_failed: set[tuple[str, torch.device]] = set()


class Route(Protocol):
    """What answers the calls of one shape: a launcher, with any fallbacks."""

    @property
    def backend(self) -> str:
        """The one that answers, and never "auto"."""

    def launch(self, logits: Tensor, operands: Operands, /) -> Result: ...


def choose(name: str, shape: Shape) -> Route:
    """Gives the route for a shape: the backend that is named, or the fallbacks of "auto"."""
    if shape.batch == 0:
        return _NoRows(shape)
    if name != "auto":
        return _Named(name, shape)
    preference = _preference(shape.device)
    if preference == ("triton", "cuda") and _is_launch_bound(shape):
        return _ByCallingMode(shape)
    return _Fallbacks(preference, shape)


def _preference(device: torch.device) -> tuple[str, ...]:
    # ROCm calls its devices "cuda" too, but neither GPU backend is for them.
    if device.type != "cuda" or torch.version.hip:
        return ("cpu",) if device.type == "cpu" else ()
    # Before Ampere, as on a T4, Triton's products of half types spill up to 2 KB a thread.
    is_old = torch.cuda.get_device_capability(device) < (8, 0)
    return ("cuda", "triton") if is_old else ("triton", "cuda")


def _is_launch_bound(shape: Shape) -> bool:
    return (
        shape.batch * shape.vocab * shape.logits_dtype.itemsize <= _LAUNCH_BOUND_BYTES
        and shape.batch * sharing.work_of_a_row(shape) <= _LAUNCH_BOUND_WORK
        and shape.k < shape.vocab
    )


class _NoRows:
    """Answers an empty batch, for which no backend is needed."""

    backend = "torch"

    def __init__(self, shape: Shape) -> None:
        self._allocate = allocator_of(shape)

    def launch(self, logits: Tensor, operands: Operands) -> Result:
        return self._allocate()


class _Named:
    """Runs the backend that was asked for by name, or raises."""

    def __init__(self, name: str, shape: Shape) -> None:
        backend = backends.load(name, shape.device)
        if reason := backend.unsupported_reason(shape):
            raise InputError(f"backend={name!r} {reason}")
        self.backend, self.launch = name, proof.launcher(name, backend, shape)


class _Fallbacks:
    """The first backend that works. Only one that cannot be built, or is wrong, is given up."""

    def __init__(self, preference: tuple[str, ...], shape: Shape) -> None:
        self._preference, self._shape = preference, shape
        self.backend, self._launch = self._first_that_loads()

    def launch(self, logits: Tensor, operands: Operands) -> Result:
        try:
            # Having failed for another shape, it is no longer trusted for this one.
            if not _failed or (self.backend, self._shape.device) not in _failed:
                return self._launch(logits, operands)
        except BackendError as error:  # a GPU's kernels compile and are tried at the first launch
            self._give_up_on(self.backend, error)
        self.backend, self._launch = self._first_that_loads()
        return self.launch(logits, operands)

    def _first_that_loads(self) -> tuple[str, Launcher]:
        for name in self._candidates():
            try:
                backend = backends.load(name, self._shape.device)
                if not backend.unsupported_reason(self._shape):
                    return name, proof.launcher(name, backend, self._shape)
            except BackendError as error:
                self._give_up_on(name, error)
        return "torch", backends.load("torch", self._shape.device).launcher(self._shape)

    def _candidates(self) -> Iterator[str]:
        return (name for name in self._preference if (name, self._shape.device) not in _failed)

    def _give_up_on(self, name: str, error: BackendError) -> None:
        if (name, self._shape.device) in _failed:
            return
        _failed.add((name, self._shape.device))
        successor = next(self._candidates(), "torch")
        warnings.warn(
            f"semkernel cannot use its {name!r} backend on {self._shape.device} "
            f"and falls back to {successor!r}: {error}",
            SemkernelWarning,
            stacklevel=2,
        )


class _ByCallingMode:
    """Gives a small call on a GPU to Triton in a CUDA graph, and otherwise to the CUDA backend.

    Triton's kernels are faster. But in an eager call the host's time decides, and the CUDA backend
    launches all of its kernels in one call.
    """

    def __init__(self, shape: Shape) -> None:
        self._shape, self._in_graph = shape, _Fallbacks(("triton", "cuda"), shape)
        self._eager: _Fallbacks | None = None

    @property
    def backend(self) -> str:
        return (self._eager or self._in_graph).backend

    def launch(self, logits: Tensor, operands: Operands) -> Result:
        if torch.cuda.is_current_stream_capturing():
            return self._in_graph.launch(logits, operands)
        if self._eager is None:
            # This may be the warm-up for a capture, during which no kernel should have to load.
            self._in_graph.launch(logits, operands)
            has_cuda = _has_cuda(self._shape.device)
            self._eager = (
                _Fallbacks(("cuda", "triton"), self._shape) if has_cuda else self._in_graph
            )
        return self._eager.launch(logits, operands)


@functools.cache
def _has_cuda(device: torch.device) -> bool:
    """Whether it is built already. A few microseconds a call would never repay a build."""
    try:
        return cuda.is_built(device) and bool(backends.load("cuda", device))
    except BackendError:
        return False

"""torch's private names."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor


def is_plain_eager(tensor: Tensor) -> bool:
    """Whether `tensor` is real memory and nothing is tracing or transforming the call."""
    return not (
        torch.compiler.is_compiling()
        or type(tensor) not in (Tensor, torch.nn.Parameter)
        or tensor.is_meta
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
    )


def current_stream(device: torch.device) -> int:
    """As a raw handle. The public way builds a `Stream`, which takes microseconds."""
    return torch._C._cuda_getCurrentRawStream(device.index)


def uncompiled(model: Any) -> Any:
    """What `torch.compile` has wrapped, or else `model` itself."""
    return getattr(model, "_orig_mod", model)


def buffers_of(module: torch.nn.Module) -> dict[str, Any]:
    """`Module.__getattr__` takes a microsecond for each name."""
    return module._buffers


class KernelModule(torch.nn.Module):
    """A module whose buffers a kernel reads: they are moved but never cast, and loaded with care.

    These are overrides and not hooks, which a pickle would have to hold.
    """

    def _make_room_for(self, saved: dict[str, Any]) -> None:
        """Called with a whole set of saved buffers, before they are copied in."""
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def move_without_casting(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

        return super()._apply(move_without_casting, recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        saved = {name: state_dict.get(prefix + name) for name in self._buffers}
        if all(tensor is not None for tensor in saved.values()):
            self._make_room_for(saved)
        super()._load_from_state_dict(state_dict, prefix, *rest)

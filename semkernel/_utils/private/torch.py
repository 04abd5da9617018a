"""torch's private names."""

import ctypes
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _get_tracing_state, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_plain_eager(tensor: Tensor) -> bool:
    """Whether `tensor` is real memory and nothing is tracing or transforming the call."""
    return not (
        is_compiling()
        or type(tensor) not in _PLAIN_TYPES
        or tensor.is_meta
        or _len_torch_dispatch_stack()
        or is_transformed()
        or _get_tracing_state()
    )


def is_transformed() -> bool:
    """Whether forward-mode AD or one of `torch.func`'s transforms is at work."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def below_autograd() -> Any:
    """A context in which an op goes on to its kernel, and records no gradient."""
    return torch._C._AutoDispatchBelowAutograd()


def parallel_for() -> ctypes.c_void_p:
    """A function of torch's stable C ABI, found among the libraries that torch has loaded."""
    return ctypes.cast(ctypes.CDLL(torch._C.__file__).torch_parallel_for, ctypes.c_void_p)


def current_stream(device: torch.device) -> int:
    """As a raw handle. The public way builds a `Stream`, which takes microseconds."""
    return torch._C._cuda_getCurrentRawStream(device.index)


def uncompiled(model: Any) -> Any:
    """What `torch.compile` has wrapped, or else `model` itself."""
    return getattr(model, "_orig_mod", model)


def is_compiled_in_place(model: torch.nn.Module) -> bool:
    """Whether by `model.compile()`, or by `model.forward = torch.compile(model.forward)`."""
    return model._compiled_call_impl is not None or hasattr(
        model.forward, "_torchdynamo_orig_callable"
    )


def has_pre_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_pre_hooks)


def weights_version(model: torch.nn.Module) -> int:
    """Gives a number that changes when a parameter is replaced, updated, frozen or thawed.

    A write through `.data` leaves no trace.
    """
    held = (each for each in model.parameters() if not each.is_meta)  # offloading makes new ones
    return hash(tuple((id(p), p.is_inference() or p._version, p.requires_grad) for p in held))


def buffers_of(module: torch.nn.Module) -> dict[str, Any]:
    """`Module.__getattr__` takes a microsecond for each name."""
    return module._buffers


class KernelModule(torch.nn.Module):
    """A module whose buffers a kernel reads. They are moved but never cast, and loaded all or none.

    These are overrides and not hooks, which a pickle would have to hold.
    """

    def _check_saved(self, saved: dict[str, Tensor], options: Any) -> None:
        """Raises unless a whole set of buffers, and its extra state, may replace the module's."""
        raise NotImplementedError

    def _buffers_replaced(self, values_kept: bool) -> None:
        """Called after a move or a load. `to_empty` keeps no values."""
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        values_kept = True

        def move_without_casting(tensor: Tensor) -> Tensor:
            nonlocal values_kept
            moved = fn(tensor)
            if moved.dtype != tensor.dtype:
                moved = tensor.to(moved.device)
            # A parent's `to_empty` arrives here too, and shows only in what it returns.
            if moved is not tensor and not moved.is_meta:
                values_kept &= not tensor.is_meta and moved.to(tensor.device).equal(tensor)
            return moved

        with torch.inference_mode(False):  # or backward could not save the buffers
            super()._apply(move_without_casting, recurse)
            self._buffers_replaced(values_kept)
        return self

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        extra_key = prefix + "_extra_state"
        buffers = {  # those that a `state_dict` holds: a subclass may have others
            name: buffer
            for name, buffer in self._buffers.items()
            if buffer is not None and name not in self._non_persistent_buffers_set
        }
        missing = [name for name in buffers if prefix + name not in state_dict]
        if len(missing) < len(buffers) or extra_key in state_dict:
            if missing:
                raise ValueError(f"the state_dict has only part of a table: it lacks {missing}")
            saved = {name: state_dict[prefix + name] for name in buffers}
            self._check_saved(saved, state_dict.setdefault(extra_key, self.get_extra_state()))
            if not metadata.get("assign_to_params_buffers"):
                saved = {name: saved[name].to(own.device) for name, own in buffers.items()}
            with torch.inference_mode(False):
                copies = {
                    name: tensor.detach().clone(memory_format=torch.contiguous_format)
                    for name, tensor in saved.items()
                }
            # torch then finds each buffer already in place, whatever its new size.
            self._buffers.update(copies)
            self._buffers_replaced(values_kept=True)
            state_dict.update({prefix + name: tensor for name, tensor in copies.items()})
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)

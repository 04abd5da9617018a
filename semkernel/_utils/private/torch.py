"""torch's private names."""

import ctypes
import warnings
import zlib
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from semkernel.errors import SemkernelWarning

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def _found(owner: Any, name: str) -> Any:
    """Gives a private name's value, or warns that it is gone and gives None."""
    if not hasattr(owner, name):
        warnings.warn(
            f"torch {torch.__version__} lacks {name}, so semkernel takes a slower route to the "
            "same results; a newer semkernel may restore the speed",
            SemkernelWarning,
            stacklevel=2,
        )
    return getattr(owner, name, None)


def _maybe() -> bool:
    """Takes the place of a test that torch lacks, with the answer that is always safe."""
    return True


# Without one of these, every call goes through the registered op, and from there to the kernels.
_has_dispatch_mode = _found(torch._C, "_len_torch_dispatch_stack") or _maybe
_is_jit_tracing = _found(torch._C, "_get_tracing_state") or _maybe
# Without one of these, the op computes in PyTorch, which every kind of autograd can follow.
_has_functorch_transform = _found(torch._C, "_are_functorch_transforms_active") or _maybe
below_autograd = _found(torch._C, "_AutoDispatchBelowAutograd")  # a context that records no graph
_CAN_AVOID_AUTOGRAD = below_autograd and _found(forward_ad, "_current_level") is not None
# Only a CUDA build has this one.
_raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)


def is_plain_eager(tensor: Tensor) -> bool:
    """Whether `tensor` is real memory and nothing is tracing or transforming the call."""
    return not (
        is_compiling()
        or type(tensor) not in _PLAIN_TYPES
        or tensor.is_meta
        or _has_dispatch_mode()
        or is_transformed()
        or _is_jit_tracing()
    )


def is_transformed() -> bool:
    """Whether forward-mode AD or one of `torch.func`'s transforms may be at work."""
    return not _CAN_AVOID_AUTOGRAD or _has_functorch_transform() or forward_ad._current_level >= 0


def parallel_for() -> ctypes.c_void_p:
    """Finds torch's thread pool, a function of its stable C ABI, in the libraries it has loaded."""
    return ctypes.cast(ctypes.CDLL(torch._C.__file__).torch_parallel_for, ctypes.c_void_p)


def current_stream(device: torch.device) -> int:
    """Gives the stream's raw handle. The public way builds a `Stream`, which takes microseconds."""
    if _raw_stream is None:
        return torch.cuda.current_stream(device).cuda_stream
    return _raw_stream(device.index)


def uncompiled(model: Any) -> Any:
    """Gives what `torch.compile` has wrapped, or else `model` itself."""
    return getattr(model, "_orig_mod", model)


def is_compiled_in_place(model: torch.nn.Module) -> bool:
    """Whether `model.compile()` or `model.forward = torch.compile(...)` may have been called."""
    return getattr(model, "_compiled_call_impl", True) is not None or hasattr(
        model.forward, "_torchdynamo_orig_callable"
    )


def has_pre_hooks(module: torch.nn.Module) -> bool:
    """Whether the module may have a hook that runs before its `forward`."""
    return bool(getattr(module, "_forward_pre_hooks", True))


def weights_version(model: torch.nn.Module) -> int:
    """Gives a number that changes when a parameter is replaced, updated, frozen or thawed.

    A write through `.data` leaves no trace.
    """
    held = (each for each in model.parameters() if not each.is_meta)  # offloading makes new ones
    return hash(tuple((id(p), p.is_inference() or _version_of(p), p.requires_grad) for p in held))


def _version_of(tensor: Tensor) -> int:
    """Gives torch's count of writes to the tensor, or without that a checksum of its bytes."""
    if (writes := getattr(tensor, "_version", None)) is not None:
        return writes
    return zlib.crc32(tensor.detach().reshape(-1).view(torch.uint8).cpu().numpy().data)


def buffers_of(module: torch.nn.Module) -> dict[str, Any]:
    """Gives the module's own buffers by name, sparing `__getattr__`'s microsecond for each."""
    return getattr(module, "_buffers", None) or dict(module.named_buffers(recurse=False))


class KernelModule(torch.nn.Module):
    """A module whose buffers a kernel reads. They are moved but never cast, and loaded all or none.

    These are overrides and not hooks, which a pickle would have to hold. If torch stopped calling
    them, a cast table would raise at the next call, and a table of another size would not load.
    """

    def _check_saved(self, saved: dict[str, Tensor], options: Any) -> None:
        """Raises unless a whole set of buffers, and its extra state, may replace the module's."""
        raise NotImplementedError

    def _buffers_replaced(self, values_kept: bool) -> None:
        """Reacts to a move or a load of the buffers. `to_empty` keeps no values."""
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
            for name, buffer in self.named_buffers(recurse=False, remove_duplicate=False)
            if name not in getattr(self, "_non_persistent_buffers_set", ())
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
            for name, tensor in copies.items():
                setattr(self, name, tensor)
            self._buffers_replaced(values_kept=True)
            state_dict.update({prefix + name: tensor for name, tensor in copies.items()})
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)

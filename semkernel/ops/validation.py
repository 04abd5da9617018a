"""Checks on the operator's arguments, which also bring them into the backends' form."""

import math
import numbers
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from semkernel import backends
from semkernel._utils.private.torch import is_plain_eager
from semkernel.errors import InputError
from semkernel.reference import LabelTokenIds

_FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_ROUNDS_TO_ONE = 1 - 2**-25  # in float32
# Between these, a difference of logits that float32 rounds to 0 or to infinity does no harm.
_LEAST_TEMPERATURE, _MOST_TEMPERATURE = 1e-30, 1e30


def check_floats(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
    if tensor.dtype not in _FLOAT_TYPES:
        raise TypeError(f"{name} must be float32, float16 or bfloat16, got {tensor.dtype}")
    _check_dense(name, tensor)


def check_embeddings(embeddings: Tensor) -> None:
    check_floats("output_embeddings", embeddings)
    if embeddings.dim() != 2 or embeddings.numel() == 0:
        shape = tuple(embeddings.shape)
        raise ValueError(f"output_embeddings must have shape [V, d], neither 0, got {shape}")


def check_logits(logits: Tensor, per_token: Tensor, name: str) -> None:
    """Raises unless the logits match `per_token`, the tensor `name` with a row for each token."""
    check_floats("logits", logits)
    if logits.shape[-1:] != per_token.shape[:1]:
        raise ValueError(
            f"logits must have shape [..., {per_token.shape[0]}] to match {name}, "
            f"got {tuple(logits.shape)}"
        )
    if logits.device != per_token.device:
        raise ValueError(f"logits are on device {logits.device} but {name} on {per_token.device}")


def check_typed(name: str, tensor: Tensor, dtype: torch.dtype, device: torch.device | None) -> None:
    """Raises unless the tensor is dense, and has this type and device."""
    if not isinstance(tensor, Tensor) or tensor.dtype != dtype:
        raise TypeError(f"{name} must be a {dtype} tensor, got {getattr(tensor, 'dtype', tensor)}")
    _check_dense(name, tensor)
    if tensor.device != device:
        raise ValueError(f"{name} must be on device {device}, got {tensor.device}")


def check_label_matrix(label_ids: Tensor, device: torch.device, least_ids: int = 1) -> None:
    check_typed("label_ids", label_ids, torch.int64, device)
    if label_ids.dim() != 2 or label_ids.shape[0] == 0 or label_ids.shape[1] < least_ids:
        raise ValueError(
            f"label_ids must have shape [L, T], not empty, got {tuple(label_ids.shape)}"
        )


def check_storage(tensor: Tensor) -> None:
    """Raises if the tensor's storage has shrunk under it, which torch allows."""
    span = tensor.numel()
    if span and not tensor.is_contiguous():
        span = 1 + sum(
            (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
    needed = (tensor.storage_offset() + span) * tensor.itemsize
    if span and needed > tensor.untyped_storage().nbytes():
        raise ValueError("a tensor's storage has been freed, as FSDP does to a sharded weight")


def checked_positive(name: str, value: float) -> float:
    _check_number(name, value)
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value}")
    return float(value)


def check_backend(backend: str) -> None:
    if backend != "auto" and backend not in backends.NAMES:
        raise InputError(f"backend must be 'auto' or one of {backends.NAMES}, got {backend!r}")


def checked_k(k: Any, vocab: int) -> int:
    if k is None:
        return vocab
    if not _is_integer(k):
        raise TypeError(f"k must be an integer or None, got {k!r}")
    if k < 1:
        raise InputError(f"k must be at least 1, got {k}")
    return min(int(k), vocab)


def checked_tau(tau: float) -> float:
    _check_number("tau", tau)
    if not 0 <= tau < _ROUNDS_TO_ONE:
        raise InputError(f"tau must lie in [0, 1) as a float32, got {tau}")
    return float(tau)


def checked_temperature(temperature: float) -> float:
    _check_number("temperature", temperature)
    if not _LEAST_TEMPERATURE <= float(temperature) <= _MOST_TEMPERATURE:
        raise InputError(
            f"temperature must be positive and finite, from {_LEAST_TEMPERATURE} to "
            f"{_MOST_TEMPERATURE}, got {temperature}"
        )
    return float(temperature)


def checked_label_ids(label_token_ids: LabelTokenIds, vocab: int, device: torch.device) -> Tensor:
    """The ids as int64 `[L, T]` on `device`. A label with fewer than T tokens repeats its first."""
    if isinstance(label_token_ids, Tensor):
        ids = _from_tensor(label_token_ids, vocab, device)
    else:
        ids = _from_lists(label_token_ids, vocab)
    # A copy to the GPU needs no wait; a copy from it does.
    if ids.device != device:
        ids = ids.to(device, non_blocking=ids.is_cpu and device.type == "cuda")
    return ids.contiguous()


def check_label_values(label_ids: Tensor, vocab: int, embeddings: Tensor | None = None) -> None:
    """Raises if an id is out of range, or its embedding is zero. This would synchronise a GPU."""
    if label_ids.min() < 0 or label_ids.max() >= vocab:
        _from_lists(label_ids.tolist(), vocab)  # raises, naming the id
    if embeddings is not None:
        is_zero = embeddings.detach()[label_ids].abs().amax(-1) == 0
        if is_zero.any():
            token = int(label_ids[is_zero][0])
            raise ValueError(f"label_token_ids has {token}, whose row of output_embeddings is zero")


def can_read(tensor: Tensor) -> bool:
    """Whether looking at values is free: no GPU to wait for, no graph to break."""
    return tensor.is_cpu and is_plain_eager(tensor)


def _check_number(name: str, value: object) -> None:
    # The plain types come first, since a test against `Real` takes longer.
    if isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a number, got {value!r}")


def _check_dense(name: str, tensor: Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got a sparse or nested one")


def _from_tensor(ids: Tensor, vocab: int, device: torch.device) -> Tensor:
    if ids.dim() not in (1, 2) or ids.numel() == 0:
        shape = tuple(ids.shape)
        raise ValueError(f"label_token_ids must have shape [L] or [L, T], not empty, got {shape}")
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise TypeError(f"label_token_ids must be integers, got {ids.dtype}")
    _check_dense("label_token_ids", ids)
    ids = ids.long() if ids.dim() == 2 else ids.long().unsqueeze(1)
    if ids.device != device and can_read(ids):
        check_label_values(ids, vocab)
    return ids


def _from_lists(labels: Any, vocab: int) -> Tensor:
    if isinstance(labels, (str, bytes, dict, set)) or not isinstance(labels, Iterable):
        raise TypeError(f"label_token_ids must be a list or a tensor of ids, got {labels!r}")
    rows = [_ids_of_label(label, position, vocab) for position, label in enumerate(labels)]
    if not rows:
        raise ValueError("label_token_ids is empty: give at least one label")
    width = max([len(row) for row in rows])
    padded = [row + row[:1] * (width - len(row)) for row in rows]
    return torch.tensor(padded, dtype=torch.int64, device="cpu")


def _ids_of_label(label: Any, position: int, vocab: int) -> list[int]:
    if not isinstance(label, (int, list, tuple)) and hasattr(label, "tolist"):
        label = label.tolist()
    ids = list(label) if isinstance(label, (list, tuple, set, range)) else [label]
    if not ids:
        raise ValueError(f"label_token_ids[{position}] is empty: a label needs a token")
    for token in ids:
        if not _is_integer(token):
            raise TypeError(f"label_token_ids[{position}] must hold integers, got {token!r}")
        if not 0 <= token < vocab:
            raise ValueError(
                f"label_token_ids[{position}] has {token}, out of range for {vocab} tokens"
            )
    return [int(token) for token in ids]


def _is_integer(value: object) -> bool:
    return isinstance(value, (int, torch.SymInt, numbers.Integral)) and not isinstance(value, bool)

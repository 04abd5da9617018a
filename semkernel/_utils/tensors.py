"""Small things done to tensors at several layers."""

from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

_BLOCK_ELEMENTS = 1 << 22  # 32 MB in float64


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


@torch.compiler.assume_constant_result
def _tf32_is_allowed(device_type: str) -> bool:
    backend: Any = torch.backends.cuda if device_type == "cuda" else torch.backends.mkldnn
    return backend.matmul.fp32_precision not in ("ieee", "none")


def rounds_float32_products(device_type: str) -> bool:
    """Whether autocast or TF32 would round a float32 matrix product. Neither reaches float64."""
    return _tf32_is_allowed(device_type) or (
        device_type != "meta" and torch.is_autocast_enabled(device_type)
    )


def is_out_of_memory(error: Exception) -> bool:
    signs = ("out of memory", "can't allocate memory")
    return isinstance(error, (torch.OutOfMemoryError, MemoryError)) or any(
        sign in str(error).lower() for sign in signs
    )


def unit_stride(matrix: Tensor) -> Tensor:
    """Makes each row contiguous. `logits[:, -1]`, whose rows lie apart, is not copied."""
    return matrix if matrix.stride()[1] == 1 else matrix.contiguous()


def as_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 2 else tensor.reshape(-1, tensor.shape[-1])


def with_leading_shape(rows: Tensor, original: Tensor) -> Tensor:
    """Undoes `as_rows`, for a result with a row for each of the original's."""
    return rows if original.dim() == 2 else rows.reshape(*original.shape[:-1], rows.shape[-1])


def columns_of(matrix: Tensor, columns: Tensor) -> Tensor:
    """Gives `matrix[:, columns]` in less host time. `index_select` would copy strided rows."""
    return matrix.gather(1, columns.expand(matrix.shape[0], -1))


def signature_of(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.dtype, tensor.device, tensor.layout


def row_blocks(
    rows: Tensor, elements_per_row: int, most_elements: int = _BLOCK_ELEMENTS
) -> tuple[Tensor, ...]:
    """Split `rows` so that a temporary of `elements_per_row` for each row stays small."""
    # Splitting would fix a symbolic batch size.
    if not isinstance(rows.shape[0], int) or rows.shape[0] * elements_per_row <= most_elements:
        return (rows,)
    return rows.split(max(1, most_elements // elements_per_row))


def numbered_blocks(
    matrix: Tensor, n_columns: int, most_elements: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Row numbers with their rows, in blocks that stay small when mapped to `n_columns`."""
    width = max(matrix.shape[1], n_columns)
    numbers = torch.arange(len(matrix), device=matrix.device)
    return zip(*(row_blocks(each, width, most_elements) for each in (numbers, matrix)), strict=True)

"""Small things done to tensors at several layers."""

from collections.abc import Iterator

import torch
from torch import Tensor

_BLOCK_ELEMENTS = 1 << 22  # 32 MB in float64


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def unit_stride(matrix: Tensor) -> Tensor:
    """Rows may lie any distance apart, so `logits[:, -1]` is not copied."""
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def row_blocks(
    rows: Tensor, elements_per_row: int, most_elements: int = _BLOCK_ELEMENTS
) -> tuple[Tensor, ...]:
    """Split `rows` so that a temporary of `elements_per_row` for each row stays small."""
    if not isinstance(rows.shape[0], int):  # splitting would fix a symbolic batch size
        return (rows,)
    return rows.split(max(1, most_elements // elements_per_row))


def numbered_blocks(
    matrix: Tensor, n_columns: int, most_elements: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Row numbers with their rows, in blocks that stay small when mapped to `n_columns`."""
    width = max(matrix.shape[1], n_columns)
    numbers = torch.arange(len(matrix), device=matrix.device)
    return zip(*(row_blocks(each, width, most_elements) for each in (numbers, matrix)), strict=True)

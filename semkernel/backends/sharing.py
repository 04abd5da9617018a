"""When a GPU computes the weights once for each distinct token, and not once for each row's.

Sharing takes two more launches and a table in scratch memory. Its kernels have not been timed on a
GPU, so it is chosen only where the others were measured to be slow.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from semkernel.backends.base import LABEL_TILE, Launcher, Operands, Result, Shape, count_tiles

# Just under batch 32 at the default sizes. There, on an H200 at commit fc6f5d8, the fused form took
# 2.6 to 4.3 times as long as the prepared one, and the gap grew in step with the work.
LEAST_WORK = 1500 * 2048
MOST_SCRATCH_ELEMENTS = 1 << 27  # 512 MB


def most_distinct(shape: Shape) -> int:
    return min(shape.vocab, shape.batch * shape.k)


def work_of_a_row(shape: Shape) -> int:
    """Counts a row's multiplications for each lane, without sharing; 0 in the prepared form."""
    return shape.k * count_tiles(shape.n_labels) * shape.dim


def shares_weights(shape: Shape, speed_without: int = 1) -> bool:
    """Whether a call of this shape computes each distinct token's weights only once.

    `speed_without` is how much more work the other kernels take on before they are slow.
    """
    is_slow = (shape.batch - 1) * work_of_a_row(shape) >= LEAST_WORK * speed_without
    return shape.is_fused and is_slow and most_distinct(shape) <= _most_tokens(shape)


def in_slices(shape: Shape, launcher_for: Callable[[Shape], Launcher]) -> Launcher:
    """Launches the rows in slices, if the table of all might not fit in scratch."""
    step = _most_tokens(shape) // shape.k
    if (
        step < 2
        or shares_weights(shape)
        or not shares_weights(shape._replace(batch=min(step, shape.batch)))
    ):
        return launcher_for(shape)
    sizes = {step, shape.batch % step or step}
    launchers = {size: launcher_for(shape._replace(batch=size)) for size in sizes}

    def launch(logits: Tensor, operands: Operands) -> Result:
        parts = [launchers[len(rows)](rows, operands) for rows in logits.split(step)]
        totals = [part.totals for part in parts if part.totals is not None]
        return Result(
            torch.cat([part.probs for part in parts]), torch.cat(totals) if totals else None
        )

    return launch


def _most_tokens(shape: Shape) -> int:
    """Counts the tokens whose weights scratch has room for, beside the table's index."""
    n_tiles = count_tiles(shape.n_labels)
    per_token = n_tiles * LABEL_TILE + shape.n_labels * shape.ids_per_label
    return (MOST_SCRATCH_ELEMENTS - shape.vocab * n_tiles) // per_token

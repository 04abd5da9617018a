"""When a GPU computes the weights once for each distinct token, and not once for each row's.

Sharing takes two more launches and a table in scratch memory. Its kernels have not been timed on a
GPU, so it is chosen only where the others were measured to be slow.
"""

from semkernel.backends.base import LABEL_TILE, Shape, count_tiles

# Just under batch 32 at the default sizes. There, on an H200 at commit fc6f5d8, the fused form took
# 2.6 to 4.3 times as long as the prepared one, and the gap grew in step with the work.
LEAST_WORK = 1500 * 2048
_MOST_SCRATCH_ELEMENTS = 1 << 27  # 512 MB


def most_distinct(shape: Shape) -> int:
    return min(shape.vocab, shape.batch * shape.k)


def shares_weights(shape: Shape, speed_without: int = 1) -> bool:
    """`speed_without`: how much more work the other kernels take on before they are slow."""
    n_tiles = count_tiles(shape.n_labels)
    repeated_work = (shape.batch - 1) * shape.k * n_tiles * shape.dim
    per_token = n_tiles * LABEL_TILE + shape.n_labels * shape.ids_per_label
    scratch = most_distinct(shape) * per_token + shape.vocab * n_tiles
    return (
        shape.is_fused
        and repeated_work >= LEAST_WORK * speed_without
        and scratch <= _MOST_SCRATCH_ELEMENTS
    )

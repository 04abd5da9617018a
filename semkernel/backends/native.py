"""Calling the C++ kernels: both libraries take one `Problem`, described in csrc/problem.h.

Its first half is packed once for each shape, and the addresses at each call. The call goes through
ctypes, which releases the GIL and needs no `Python.h`.
"""

import struct
from collections.abc import Callable

import torch
from torch import Tensor

from semkernel.backends.base import Launcher, Operands, Result, Shape, allocator_of
from semkernel.backends.sharing import shares_weights

_DTYPE_CODE = {None: 0, torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
_SIZES, _ADDRESSES = struct.Struct("10qdq2f"), struct.Struct("PqPP 5Pq")


def sizes_of(shape: Shape) -> bytes:
    """Packs the half of a `Problem` that stays the same from call to call."""
    return _SIZES.pack(
        shape.batch, shape.vocab, shape.k, shape.n_labels, shape.ids_per_label,
        _DTYPE_CODE[shape.logits_dtype], shape.with_totals, shape.stored_tiles,
        _DTYPE_CODE[shape.embeddings_dtype], shape.dim, shape.tau, shares_weights(shape),
        shape.inverse_temperature, shape.reach,
    )  # fmt: skip


def without_addresses(shape: Shape) -> bytes:
    return sizes_of(shape) + bytes(_ADDRESSES.size)


def launcher(shape: Shape, solve: Callable[[bytes], None]) -> Launcher:
    """Makes a launcher that allocates the result, and hands `solve` a whole `Problem`."""
    sizes, pack, allocate = sizes_of(shape), _ADDRESSES.pack, allocator_of(shape)

    def launch(logits: Tensor, operands: Operands) -> Result:
        probs, totals = result = allocate()
        outputs = probs.data_ptr(), 0 if totals is None else totals.data_ptr()
        solve(sizes + pack(logits.data_ptr(), logits.stride()[0], *outputs, *operands.addresses))
        return result

    return launch

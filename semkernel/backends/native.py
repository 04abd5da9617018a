"""Calling the C++ kernels: both libraries take one `Problem`, described in csrc/problem.h.

The call goes through ctypes, which releases the GIL, needs no `Python.h` and costs about a
microsecond, where the kernels themselves take tens.
"""

import ctypes
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from semkernel.backends.base import Cosines, Result, Table, empty_result

_DTYPE_CODE = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}


class Problem(ctypes.Structure):
    _fields_ = (
        ("logits", ctypes.c_void_p),
        ("logits_dtype", ctypes.c_int64),
        ("logits_stride", ctypes.c_int64),
        ("batch", ctypes.c_int64),
        ("vocab", ctypes.c_int64),
        ("k", ctypes.c_int64),
        ("label_ids", ctypes.c_void_p),
        ("n_labels", ctypes.c_int64),
        ("ids_per_label", ctypes.c_int64),
        ("probs", ctypes.c_void_p),
        ("totals", ctypes.c_void_p),
        ("log_peak", ctypes.c_void_p),
        ("tile_index", ctypes.c_void_p),
        ("tiles", ctypes.c_void_p),
        ("embeddings", ctypes.c_void_p),
        ("embeddings_dtype", ctypes.c_int64),
        ("embeddings_stride", ctypes.c_int64),
        ("dim", ctypes.c_int64),
        ("tau", ctypes.c_double),
    )


class NativeBackend(ABC):
    @abstractmethod
    def unsupported_reason(
        self, device: torch.device, vocab: int, k: int, n_labels: int
    ) -> str | None: ...

    @abstractmethod
    def solve(self, problem: Problem, device: torch.device) -> None: ...

    def fused(
        self, logits: Tensor, cosines: Cosines, label_ids: Tensor, k: int, with_totals: bool
    ) -> Result:
        result, embeddings = empty_result(logits, label_ids, with_totals), cosines.embeddings
        problem = _make_problem(logits, label_ids, k, result)
        problem.embeddings = embeddings.data_ptr()
        problem.embeddings_dtype = _DTYPE_CODE[embeddings.dtype]
        problem.embeddings_stride = embeddings.stride(0)
        problem.dim = embeddings.shape[1]
        problem.tau = cosines.tau
        self.solve(problem, logits.device)
        return result

    def prepared(
        self, logits: Tensor, table: Table, label_ids: Tensor, k: int, with_totals: bool
    ) -> Result:
        result = empty_result(logits, label_ids, with_totals)
        problem = _make_problem(logits, label_ids, k, result)
        problem.log_peak = table.log_peak.data_ptr()
        problem.tile_index = table.tile_index.data_ptr()
        problem.tiles = table.tiles.data_ptr()
        self.solve(problem, logits.device)
        return result


def _make_problem(logits: Tensor, label_ids: Tensor, k: int, result: Result) -> Problem:
    """The fields that both forms have, in their order: ctypes is slower with keywords."""
    batch, vocab = logits.shape
    n_labels, ids_per_label = label_ids.shape
    return Problem(
        logits.data_ptr(),
        _DTYPE_CODE[logits.dtype],
        logits.stride(0),
        batch,
        vocab,
        k,
        label_ids.data_ptr(),
        n_labels,
        ids_per_label,
        result.probs.data_ptr(),
        None if result.totals is None else result.totals.data_ptr(),
    )

"""Calling the C++ kernels: both libraries take one `Problem`, described in csrc/problem.h.

The call goes through ctypes, which releases the GIL, needs no `Python.h` and costs about a
microsecond, where the kernels themselves take tens.
"""

import ctypes
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from semkernel.backends.table import WeightTable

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
    def refusal(self, device: torch.device, vocab: int, k: int, n_labels: int) -> str | None: ...

    @abstractmethod
    def solve(self, problem: Problem, device: torch.device) -> None: ...

    def fused(
        self,
        logits: Tensor,
        embeddings: Tensor,
        label_ids: Tensor,
        k: int,
        tau: float,
        with_totals: bool,
    ) -> tuple[Tensor, Tensor | None]:
        problem, probs, totals = _pose(logits, label_ids, k, with_totals)
        problem.embeddings = embeddings.data_ptr()
        problem.embeddings_dtype = _DTYPE_CODE[embeddings.dtype]
        problem.embeddings_stride = embeddings.stride(0)
        problem.dim = embeddings.shape[1]
        problem.tau = tau
        self.solve(problem, logits.device)
        return probs, totals

    def prepared(
        self, logits: Tensor, table: WeightTable, label_ids: Tensor, k: int, with_totals: bool
    ) -> tuple[Tensor, Tensor | None]:
        problem, probs, totals = _pose(logits, label_ids, k, with_totals)
        problem.log_peak = table.log_peak.data_ptr()
        problem.tile_index = table.tile_index.data_ptr()
        problem.tiles = table.tiles.data_ptr()
        self.solve(problem, logits.device)
        return probs, totals


def _pose(
    logits: Tensor, label_ids: Tensor, k: int, with_totals: bool
) -> tuple[Problem, Tensor, Tensor | None]:
    batch, vocab = logits.shape
    n_labels, ids_per_label = label_ids.shape
    probs = torch.empty(batch, n_labels, dtype=torch.float32, device=logits.device)
    totals = probs.new_empty(batch, 2) if with_totals else None
    problem = Problem(
        logits.data_ptr(),
        _DTYPE_CODE[logits.dtype],
        logits.stride(0),
        batch,
        vocab,
        k,
        label_ids.data_ptr(),
        n_labels,
        ids_per_label,
        probs.data_ptr(),
        None if totals is None else totals.data_ptr(),
    )
    return problem, probs, totals

"""Handing checked arguments to a backend, in either form. Nothing here records a gradient."""

import torch
from torch import Tensor

from semkernel import backends
from semkernel._utils.tensors import unit_stride
from semkernel.backends.base import Backend, Result, empty_result
from semkernel.ops.table import WeightTable
from semkernel.ops.weights import CosineWeights

Weights = WeightTable | CosineWeights  # the prepared form, and the fused form


def vote(
    logits: Tensor, weights: Weights, label_ids: Tensor, k: int, with_totals: bool, backend: str
) -> Result:
    """For logits `[B, V]` and contiguous ids `[L, T]`."""
    if logits.shape[0] == 0:
        return empty_result(logits, label_ids, with_totals)
    return _run(logits, weights, label_ids, k, with_totals, backend).result


def backend_in_use(weights: Weights, label_ids: Tensor, k: int, backend: str) -> str:
    """What `backend` resolves to. A row is run, since a kernel may fail at its first launch."""
    row = torch.zeros(1, weights.vocab, dtype=torch.float32, device=label_ids.device)
    return _run(row, weights, label_ids, k, False, backend).backend


def _run(
    logits: Tensor, weights: Weights, label_ids: Tensor, k: int, with_totals: bool, backend: str
) -> backends.Outcome[Result]:
    rows = unit_stride(logits)

    def call(chosen: Backend) -> Result:
        if isinstance(weights, WeightTable):
            return chosen.prepared(rows, weights, label_ids, k, with_totals)
        return chosen.fused(rows, weights, label_ids, k, with_totals)

    return backends.run(backend, rows.device, rows.shape[1], k, label_ids.shape[0], call)

"""Both forms as `torch.library` ops, with their fake kernels and their backward passes.

The dispatcher costs more than the kernels do at batch 1, so a plain eager call that needs no
gradient goes straight to the function behind the registered op.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from semkernel._utils.private.torch import is_plain_eager
from semkernel.backends import pytorch
from semkernel.backends.base import Result, empty_result
from semkernel.ops import dispatch, validation
from semkernel.ops.table import WeightTable
from semkernel.ops.weights import CosineWeights


def fused(
    logits: Tensor, embeddings: Tensor, label_ids: Tensor, k: int, tau: float, backend: str
) -> Tensor:
    """Probabilities `[..., L]` from checked arguments."""
    direct = _can_skip_dispatcher(logits) and _can_skip_dispatcher(embeddings)
    op = _fused if direct else _fused_op
    return _with_leading_shape(op(_as_rows(logits), embeddings, label_ids, k, tau, backend), logits)


def prepared(
    logits: Tensor, table: WeightTable, label_ids: Tensor, k: int, with_totals: bool, backend: str
) -> Result:
    """The result for logits `[..., V]`, in their leading shape."""
    validation.check_logits(logits, table.log_peak, "the prepared weights")
    rows = _as_rows(logits)
    if _can_skip_dispatcher(logits):
        probs, totals = dispatch.vote(rows, table, label_ids, k, with_totals, backend)
    else:
        probs, totals = _prepared_op(rows, *table, label_ids, k, with_totals, backend)
    totals = _with_leading_shape(totals, logits) if with_totals and totals is not None else None
    return Result(_with_leading_shape(probs, logits), totals)


def _can_skip_dispatcher(tensor: Tensor) -> bool:
    needs_grad = tensor.requires_grad and torch.is_grad_enabled()
    return not needs_grad and is_plain_eager(tensor)


def _as_rows(logits: Tensor) -> Tensor:
    return logits if logits.dim() == 2 else logits.reshape(-1, logits.shape[-1])


def _with_leading_shape(rows: Tensor, logits: Tensor) -> Tensor:
    return rows if logits.dim() == 2 else rows.reshape(*logits.shape[:-1], rows.shape[-1])


def _fused(
    logits: Tensor, embeddings: Tensor, label_ids: Tensor, k: int, tau: float, backend: str
) -> Tensor:
    weights = CosineWeights.of(embeddings, tau)
    return dispatch.vote(logits, weights, label_ids.contiguous(), k, False, backend).probs


_fused_op = torch.library.custom_op("semkernel::semantic_softmax", _fused, mutates_args=())


@torch.library.custom_op("semkernel::prepared_vote", mutates_args=())
def _prepared_op(
    logits: Tensor,
    log_peak: Tensor,
    tile_index: Tensor,
    tiles: Tensor,
    label_ids: Tensor,
    k: int,
    with_totals: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    table = WeightTable(log_peak, tile_index, tiles)
    return _as_outputs(dispatch.vote(logits, table, label_ids, k, with_totals, backend))


def _as_outputs(result: Result) -> tuple[Tensor, Tensor]:
    """An op cannot return None, so totals that nobody asked for are `[B, 0]`."""
    probs, totals = result
    return probs, probs.new_empty(probs.shape[0], 0) if totals is None else totals


@_fused_op.register_fake
def _fused_fake(logits: Tensor, embeddings: Tensor, label_ids: Tensor, *options: Any) -> Tensor:
    return empty_result(logits, label_ids, False).probs


@_prepared_op.register_fake
def _prepared_fake(logits: Tensor, *inputs: Any) -> tuple[Tensor, Tensor]:
    *_table, label_ids, _k, with_totals, _backend = inputs
    return _as_outputs(empty_result(logits, label_ids, with_totals))


def _save_fused(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    *tensors, ctx.k, ctx.tau, _backend = inputs
    ctx.save_for_backward(*tensors)


def _save_prepared(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    *tensors, ctx.k, ctx.with_totals, _backend = inputs
    ctx.save_for_backward(*tensors)


def _alias(tensor: Tensor) -> Tensor:
    """A node of its own. Logits come from the embeddings, and that path must not count twice."""
    with torch.enable_grad():
        return tensor.view_as(tensor)


def _gradients(
    ctx: Any, inputs: Sequence[Tensor], outputs: Sequence[Tensor], grad_outputs: Sequence[Tensor]
) -> tuple[Tensor | None, ...]:
    needed = ctx.needs_input_grad
    wanted = list(itertools.compress(inputs, needed))
    grads = iter(
        torch.autograd.grad(outputs, wanted, grad_outputs, create_graph=torch.is_grad_enabled())
    )
    return tuple(next(grads) if need else None for need in needed)


# The kernels keep no activations, so both backward passes recompute on the PyTorch route.
def _fused_backward(ctx: Any, grad_probs: Tensor) -> tuple[Tensor | None, ...]:
    logits, embeddings, label_ids = (_alias(tensor) for tensor in ctx.saved_tensors)
    with torch.enable_grad():
        weights = CosineWeights.of(embeddings, ctx.tau)
        probs = pytorch.fused(logits, weights, label_ids, ctx.k, False).probs
    return _gradients(ctx, (logits, embeddings), (probs,), (grad_probs,))


def _prepared_backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
    logits, log_peak, tile_index, tiles, label_ids = ctx.saved_tensors
    logits, table = _alias(logits), WeightTable(log_peak, tile_index, tiles)
    with torch.enable_grad():
        probs, totals = pytorch.prepared(logits, table, label_ids, ctx.k, ctx.with_totals)
    outputs = (probs,) if totals is None else (probs, totals)
    return _gradients(ctx, (logits,), outputs, grad_outputs[: len(outputs)])


_fused_op.register_autograd(_fused_backward, setup_context=_save_fused)
_prepared_op.register_autograd(_prepared_backward, setup_context=_save_prepared)

"""The fused operator, and both forms' registration with `torch.library`.

The dispatcher costs more than the kernels do at batch 1, so a plain eager call that needs no
gradient goes straight to the function behind the registered op.
"""

import ctypes
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from semkernel import arguments, backends
from semkernel.backends import pytorch
from semkernel.backends.table import WeightTable
from semkernel.reference import LabelTokenIds


def semantic_softmax(
    logits: Tensor,
    output_embeddings: Tensor,
    label_token_ids: LabelTokenIds,
    *,
    k: int | None = 50,
    tau: float = 0.8,
    backend: str = "auto",
) -> Tensor:
    """Let the `k` most likely tokens vote for the labels they resemble.

    Args:
        logits: `[..., V]`, in float32, float16 or bfloat16.
        output_embeddings: `[V, d]`, the weight of the model's output head.
        label_token_ids: an id, or a list of ids, for each of the L labels.
        k: how many tokens may vote; `None` for the whole vocabulary.
        tau: the cosine that a token must exceed to vote for a label.
        backend: `"auto"`, `"triton"`, `"cuda"`, `"cpu"` or `"torch"`.

    Returns:
        Float32 probabilities `[..., L]`. For a fixed set of labels `SemanticSoftmax` is faster.
    """
    arguments.check_embeddings(output_embeddings)
    arguments.check_logits(logits, output_embeddings, "output_embeddings")
    arguments.check_backend(backend)
    vocab = output_embeddings.shape[0]
    k, tau = arguments.checked_k(k, vocab), arguments.checked_tau(tau)
    label_ids = arguments.checked_label_ids(label_token_ids, vocab, logits.device)
    if arguments.can_read(output_embeddings):
        arguments.check_label_values(label_ids, vocab, output_embeddings)

    direct = _can_skip_dispatcher(logits) and _can_skip_dispatcher(output_embeddings)
    op = _fused if direct else _fused_op
    probs = op(_as_rows(logits), output_embeddings, label_ids, k, tau, backend)
    return _with_leading_shape(probs, logits)


def prepared_vote(
    logits: Tensor, table: WeightTable, label_ids: Tensor, k: int, with_totals: bool, backend: str
) -> tuple[Tensor, Tensor | None]:
    """Probabilities `[..., L]` and, if asked for, `[..., 2]` of log_total and logsumexp."""
    arguments.check_logits(logits, table.log_peak, "the prepared weights")
    rows = _as_rows(logits)
    if _can_skip_dispatcher(logits):
        probs, totals = _prepared(rows, table, label_ids, k, with_totals, backend)
    else:
        probs, totals = _prepared_op(rows, *table, label_ids, k, with_totals, backend)
    probs = _with_leading_shape(probs, logits)
    if totals is None or not with_totals:
        return probs, None
    return probs, _with_leading_shape(totals, logits)


def fused_vote(
    logits: Tensor,
    embeddings: Tensor,
    label_ids: Tensor,
    k: int,
    tau: float,
    with_totals: bool,
    backend: str,
) -> tuple[Tensor, Tensor | None]:
    """The fused counterpart of `prepared_vote`, for checked `[B, V]` logits and no gradient."""
    tensors = _unit_stride(logits), _unit_stride(embeddings), label_ids.contiguous()
    inputs = *tensors, k, round_to_float32(tau), with_totals
    shape = logits.shape[1], k, label_ids.shape[0]
    return backends.run(backend, logits.device, *shape, lambda chosen: chosen.fused(*inputs))[1]


def round_to_float32(value: float) -> float:
    return ctypes.c_float(value).value


def _can_skip_dispatcher(tensor: Tensor) -> bool:
    needs_grad = tensor.requires_grad and torch.is_grad_enabled()
    return not needs_grad and arguments.is_plain_eager(tensor)


def _as_rows(logits: Tensor) -> Tensor:
    return logits if logits.dim() == 2 else logits.reshape(-1, logits.shape[-1])


def _with_leading_shape(rows: Tensor, logits: Tensor) -> Tensor:
    return rows if logits.dim() == 2 else rows.reshape(*logits.shape[:-1], rows.shape[-1])


def _unit_stride(matrix: Tensor) -> Tensor:
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def _empty_result(logits: Tensor, columns: int) -> Tensor:
    return logits.new_empty(logits.shape[0], columns, dtype=torch.float32)


def _fused(
    logits: Tensor, embeddings: Tensor, label_ids: Tensor, k: int, tau: float, backend: str
) -> Tensor:
    if logits.shape[0] == 0:
        return _empty_result(logits, label_ids.shape[0])
    return fused_vote(logits, embeddings, label_ids, k, tau, False, backend)[0]


def _prepared(
    logits: Tensor, table: WeightTable, label_ids: Tensor, k: int, with_totals: bool, backend: str
) -> tuple[Tensor, Tensor | None]:
    (batch, vocab), n_labels = logits.shape, label_ids.shape[0]
    if batch == 0:
        return _empty_result(logits, n_labels), _empty_result(logits, 2) if with_totals else None
    inputs = _unit_stride(logits), table, label_ids, k, with_totals
    return backends.run(
        backend, logits.device, vocab, k, n_labels, lambda chosen: chosen.prepared(*inputs)
    )[1]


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
    probs, totals = _prepared(logits, table, label_ids, k, with_totals, backend)
    return probs, _empty_result(logits, 0) if totals is None else totals


@_fused_op.register_fake
def _fused_fake(logits: Tensor, embeddings: Tensor, label_ids: Tensor, *options: Any) -> Tensor:
    return _empty_result(logits, label_ids.shape[0])


@_prepared_op.register_fake
def _prepared_fake(logits: Tensor, *inputs: Any) -> tuple[Tensor, Tensor]:
    label_ids, _, with_totals, _ = inputs[3:]
    return _empty_result(logits, label_ids.shape[0]), _empty_result(logits, 2 if with_totals else 0)


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:-3])
    ctx.options = inputs[-3:-1]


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


def _fused_backward(ctx: Any, grad_probs: Tensor) -> tuple[Tensor | None, ...]:
    logits, embeddings, label_ids = (_alias(tensor) for tensor in ctx.saved_tensors)
    k, tau = ctx.options
    with torch.enable_grad():
        probs, _ = pytorch.fused(logits, embeddings, label_ids, k, round_to_float32(tau), False)
    return _gradients(ctx, (logits, embeddings), (probs,), (grad_probs,))


def _prepared_backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
    logits, log_peak, tile_index, tiles, label_ids = ctx.saved_tensors
    logits, table = _alias(logits), WeightTable(log_peak, tile_index, tiles)
    with torch.enable_grad():
        probs, totals = pytorch.prepared(logits, table, label_ids, *ctx.options)
    outputs = (probs,) if totals is None else (probs, totals)
    return _gradients(ctx, (logits,), outputs, grad_outputs[: len(outputs)])


_fused_op.register_autograd(_fused_backward, setup_context=_save_inputs)
_prepared_op.register_autograd(_prepared_backward, setup_context=_save_inputs)

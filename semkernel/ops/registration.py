"""Both forms as `torch.library` ops: their kernels, their fake kernels and their derivatives.

torch's dispatcher costs more than the kernels do at batch 1, so a plain eager call that needs no
gradient goes round it. Anyone may call an op, so it checks all of its arguments itself.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from semkernel._utils.private.torch import below_autograd, is_plain_eager, is_transformed
from semkernel.backends import pytorch
from semkernel.backends.base import Result
from semkernel.ops.dispatch import Dispatcher, Weights, checked_shape
from semkernel.ops.table import WeightTable
from semkernel.ops.weights import CosineWeights

Outputs = tuple[Tensor, Tensor]  # an op cannot return None, so unwanted totals are [B, 0]
# Takes logits, weights, label ids, k, whether totals are wanted, a backend and a temperature.
Solve = Callable[[Tensor, Weights, Tensor, int, bool, str, float], Result]

_library = torch.library.Library("semkernel", "FRAGMENT")


def can_skip_the_op(tensor: Tensor) -> bool:
    """Whether nothing needs to see the call: no autograd, compiler, tracer or transform."""
    return is_plain_eager(tensor) and not (tensor.requires_grad and torch.is_grad_enabled())


def fused(
    logits: Tensor,
    embeddings: Tensor,
    label_ids: Tensor,
    k: int,
    tau: float,
    backend: str,
    temperature: float,
) -> Tensor:
    """Probabilities `[B, L]` from checked arguments."""
    if can_skip_the_op(logits) and can_skip_the_op(embeddings):
        dispatcher = Dispatcher(CosineWeights.of(embeddings, tau), label_ids)
        return dispatcher.vote(logits, k, False, backend, temperature).probs
    probs: Tensor = _fused_op(logits, embeddings, label_ids, k, tau, backend, temperature)
    return probs


def prepared(
    logits: Tensor,
    table: WeightTable,
    label_ids: Tensor,
    k: int,
    with_totals: bool,
    backend: str,
    temperature: float,
) -> Result:
    """Votes with a table on logits `[B, V]`, through the registered op."""
    probs, totals = _prepared_op(logits, *table, label_ids, k, with_totals, backend, temperature)
    return Result(probs, totals if with_totals else None)


def _fused(
    solve: Solve,
    logits: Tensor,
    embeddings: Tensor,
    label_ids: Tensor,
    k: int,
    tau: float,
    backend: str,
    temperature: float = 1.0,  # torch leaves out an argument that has its default value
) -> Tensor:
    CosineWeights(embeddings, tau).check(label_ids)
    weights = CosineWeights.of(embeddings, tau)
    return solve(logits, weights, label_ids.contiguous(), k, False, backend, temperature).probs


def _prepared(
    solve: Solve,
    logits: Tensor,
    log_peak: Tensor,
    tile_index: Tensor,
    tiles: Tensor,
    label_ids: Tensor,
    k: int,
    with_totals: bool,
    backend: str,
    temperature: float = 1.0,
) -> Outputs:
    tensors = log_peak, tile_index, tiles
    WeightTable(*tensors).check(label_ids)
    table = WeightTable(*(tensor.detach().contiguous() for tensor in tensors))
    probs, totals = solve(
        logits, table, label_ids.contiguous(), k, with_totals, backend, temperature
    )
    return probs, probs.new_empty(probs.shape[0], 0) if totals is None else totals


def _with_kernels(logits: Tensor, weights: Weights, label_ids: Tensor, *options: Any) -> Result:
    result = Dispatcher(weights, label_ids).vote(logits, *options)
    if isinstance(weights, WeightTable) and logits.is_cpu and math.isnan(result.probs.sum().item()):
        weights.check_values(label_ids)  # NaN is all that most backends say of a bad index
    return result


def _with_fakes(logits: Tensor, weights: Weights, label_ids: Tensor, *options: Any) -> Result:
    shape = checked_shape(logits, weights, label_ids, *options)
    probs = logits.new_empty(shape.batch, shape.n_labels, dtype=torch.float32)
    return Result(probs, probs.new_empty(shape.batch, 2) if shape.with_totals else None)


def _with_pytorch(logits: Tensor, weights: Weights, label_ids: Tensor, *options: Any) -> Result:
    shape = checked_shape(logits, weights, label_ids, *options)
    if isinstance(weights, WeightTable):
        return pytorch.prepared(logits, weights, label_ids, shape)
    return pytorch.fused(logits, weights, label_ids, shape)


class _Recomputed(torch.autograd.Function):
    """Differentiates an op by recomputing it in PyTorch, since the kernels keep no activations."""

    @staticmethod
    def forward(ctx: Any, op: Any, in_pytorch: Callable[..., Any], *arguments: Any) -> Any:
        tensors = [each for each in arguments if isinstance(each, Tensor)]  # they come first
        ctx.save_for_backward(*tensors)
        ctx.in_pytorch, ctx.options = in_pytorch, arguments[len(tensors) :]
        with below_autograd():
            return op(*arguments)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        with torch.enable_grad():
            # Nodes of their own: logits come from the embeddings, and that must not count twice.
            inputs = [tensor.view_as(tensor) for tensor in ctx.saved_tensors]
            outputs = ctx.in_pytorch(*inputs, *ctx.options)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        has_graph = [output.requires_grad for output in outputs]
        grads = torch.autograd.grad(
            list(itertools.compress(outputs, has_graph)),
            list(itertools.compress(inputs, ctx.needs_input_grad[2:])),
            list(itertools.compress(grad_outputs, has_graph)),
            create_graph=torch.is_grad_enabled(),
            allow_unused=True,
        )
        found = iter(grads)
        return tuple(next(found) if needed else None for needed in ctx.needs_input_grad)


def _register(schema: str, form: Callable[..., Any], n_differentiable: int) -> Any:
    """Defines the op of one form, with its kernel, its fake kernel and its derivative."""
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    op = getattr(torch.ops.semkernel, name).default
    in_pytorch = functools.partial(form, _with_pytorch)

    def differentiate(*arguments: Any) -> Any:
        if is_transformed():  # these differentiate as they go, and so need PyTorch's operations
            return in_pytorch(*arguments)
        inputs = arguments[:n_differentiable]
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
            return _Recomputed.apply(op, in_pytorch, *arguments)
        with below_autograd():
            return op(*arguments)

    _library.impl(name, functools.partial(form, _with_kernels), "CompositeExplicitAutograd")
    _library.impl(name, differentiate, "Autograd")
    torch.library.register_fake(op, lambda *arguments: form(_with_fakes, *arguments), lib=_library)
    return op


_fused_op = _register(
    "semantic_softmax(Tensor logits, Tensor embeddings, Tensor label_ids, SymInt k, float tau, "
    "str backend, float temperature=1.0) -> Tensor",
    _fused,
    n_differentiable=2,
)
_prepared_op = _register(
    "prepared_vote(Tensor logits, Tensor log_peak, Tensor tile_index, Tensor tiles, "
    "Tensor label_ids, SymInt k, bool with_totals, str backend, float temperature=1.0) "
    "-> (Tensor, Tensor)",
    _prepared,
    n_differentiable=1,
)

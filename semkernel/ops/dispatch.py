"""Handing tensors to a backend, in either form. Nothing here records a gradient.

A call's signature is all that its checks and its choice of backend depend on. Both are done the
first time that a signature is seen, so a later call costs one look-up. Row strides are no part of
it: `logits[:, -1]` has the same signature however long the sequence has grown.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from semkernel._utils.tensors import signature_of, unit_stride
from semkernel.backends import choice
from semkernel.backends.base import Operands, Result, Shape
from semkernel.ops import validation
from semkernel.ops.table import WeightTable
from semkernel.ops.weights import CosineWeights

Weights = WeightTable | CosineWeights  # the prepared form, and the fused form

_MOST_SIGNATURES = 1024  # in each cache
# By the signature of the weights, and then by that of the call.
_routes: dict[Hashable, dict[Hashable, choice.Route]] = {}


class Dispatcher:
    """Sends logits to the right backend, for some weights and contiguous ids `[L, T]`.

    It is valid as long as their memory stays where it is.
    """

    def __init__(self, weights: Weights, label_ids: Tensor) -> None:
        signature = weights.signature(), signature_of(label_ids)
        routes = _routes.get(signature)
        if routes is None:
            weights.check(label_ids)
            _make_room_in(_routes)
            routes = _routes[signature] = {}
        self._routes = routes
        for tensor in (label_ids, *weights.tensors):
            validation.check_storage(tensor)
        self.operands = Operands(weights, label_ids, (label_ids.data_ptr(), *weights.addresses()))

    def vote(
        self,
        logits: Tensor,
        k: int | None,
        with_totals: bool,
        backend: str,
        temperature: float = 1.0,
    ) -> Result:
        """Gives the probabilities, and the totals if wanted, for logits `[B, V]`."""
        route = self._route(logits, k, with_totals, backend, temperature)
        validation.check_storage(logits)
        return route.launch(unit_stride(logits), self.operands)

    def backend_in_use(self, k: int | None, backend: str) -> str:
        """What `backend` resolves to. A row is run, since a kernel may fail at its first launch."""
        weights, label_ids, _ = self.operands
        row = torch.zeros(1, weights.vocab, dtype=torch.float32, device=label_ids.device)
        self.vote(row, k, False, backend)
        return self._route(row, k, False, backend, 1.0).backend

    def _route(
        self, logits: Tensor, k: int | None, with_totals: bool, backend: str, temperature: float
    ) -> choice.Route:
        signature = signature_of(logits), k, with_totals, backend, temperature
        route = self._routes.get(signature)
        if route is None:
            weights, label_ids, _ = self.operands
            shape = checked_shape(logits, weights, label_ids, k, with_totals, backend, temperature)
            _make_room_in(self._routes)
            route = self._routes[signature] = choice.choose(backend, shape)
        return route


def checked_shape(
    logits: Tensor,
    weights: Weights,
    label_ids: Tensor,
    k: int | None,
    with_totals: bool,
    backend: str,
    temperature: float,
) -> Shape:
    """Checks the rest of a call against weights that have passed their own `check`."""
    is_fused = isinstance(weights, CosineWeights)
    name = "output_embeddings" if is_fused else "the prepared weights"
    validation.check_logits(logits, weights.tensors[0], name)
    if logits.dim() != 2:
        raise ValueError(f"logits must have shape [B, V], got {tuple(logits.shape)}")
    validation.check_backend(backend)
    (batch, vocab), (n_labels, ids_per_label) = logits.shape, label_ids.shape
    k = validation.checked_k(k, vocab)
    shape = Shape(
        logits.device, batch, vocab, k, n_labels, ids_per_label, logits.dtype, with_totals
    )._replace(temperature=validation.checked_temperature(temperature))
    if isinstance(weights, WeightTable):
        return shape._replace(stored_tiles=weights.tiles.shape[0])
    embeddings = weights.embeddings
    return shape._replace(
        embeddings_dtype=embeddings.dtype, dim=embeddings.shape[1], tau=weights.tau
    )


def _make_room_in(cache: dict[Hashable, Any]) -> None:
    if len(cache) >= _MOST_SIGNATURES:
        cache.clear()

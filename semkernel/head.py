"""The prepared form: w(v, l) does not depend on the input, so it is computed once."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from semkernel._utils.private.torch import KernelModule, buffers_of
from semkernel.backends.base import LABEL_TILE, Result
from semkernel.ops import dispatch, registration, validation
from semkernel.ops.table import WeightTable
from semkernel.ops.weights import blocks_from_embeddings, blocks_from_weights
from semkernel.reference import LabelTokenIds


class Vote(NamedTuple):
    probs: Tensor
    """`[..., L]`, as `SemanticSoftmax.forward` gives them."""
    log_total: Tensor
    """`[...]`, the log of s summed over the labels; `-inf` where nobody votes."""
    logsumexp: Tensor
    """`[...]`, of the whole row of logits."""


def as_vote(result: Result) -> Vote:
    assert result.totals is not None
    log_total, logsumexp = result.totals.unbind(-1)
    return Vote(result.probs, log_total, logsumexp)


class SemanticSoftmax(KernelModule):
    """Semantic Softmax for a fixed set of labels. Takes the arguments of `semantic_softmax`.

    It keeps no reference to the embeddings, and differentiates the logits only.
    """

    log_peak: Tensor
    tile_index: Tensor
    tiles: Tensor
    label_ids: Tensor

    def __init__(
        self,
        output_embeddings: Tensor,
        label_token_ids: LabelTokenIds,
        *,
        k: int | None = 50,
        tau: float = 0.8,
        backend: str = "auto",
    ) -> None:
        validation.check_embeddings(output_embeddings)
        self._configure(output_embeddings, label_token_ids, k, backend)
        self.tau: float | None = validation.checked_tau(tau)
        validation.check_label_values(self.label_ids, len(output_embeddings), output_embeddings)
        blocks = blocks_from_embeddings(output_embeddings.detach(), self.label_ids, self.tau)
        self._store(blocks, len(output_embeddings))

    @classmethod
    def from_weights(
        cls,
        weights: Tensor,
        label_token_ids: LabelTokenIds,
        *,
        k: int | None = 50,
        backend: str = "auto",
    ) -> Self:
        """Vote with any non-negative `[V, L]` table. The ids serve rows where nobody votes."""
        if not isinstance(weights, Tensor):
            raise TypeError(f"weights must be a torch.Tensor, got {type(weights).__name__}")
        if weights.dim() != 2 or weights.numel() == 0:
            raise ValueError(f"weights must have shape [V, L], got {tuple(weights.shape)}")
        prepared = cls.__new__(cls)
        prepared._configure(weights, label_token_ids, k, backend)
        prepared.tau = None
        if weights.shape[1] != len(prepared.label_ids):
            raise ValueError(
                f"weights has {weights.shape[1]} columns "
                f"but label_token_ids has {len(prepared.label_ids)} labels"
            )
        validation.check_label_values(prepared.label_ids, len(weights))
        prepared._store(blocks_from_weights(weights.detach()), len(weights))
        return prepared

    def forward(self, logits: Tensor) -> Tensor:
        """Float32 probabilities `[..., L]` from logits `[..., V]`."""
        return self._run(logits, with_totals=False).probs

    def vote(self, logits: Tensor) -> Vote:
        """The probabilities and their scale, at the cost of an exponential for each logit."""
        return as_vote(self._run(logits, with_totals=True))

    def weights_of(self, token_ids: Tensor) -> Tensor:
        """w(v, l) as `[..., L]` for the tokens `[...]`."""
        return self._table().lookup(self.label_ids)(token_ids).unscaled()

    def backend_in_use(self) -> str:
        """The backend that answers on the module's device, found by running one row."""
        return dispatch.backend_in_use(self._table(), self.label_ids, self.k, self.backend)

    def extra_repr(self) -> str:
        return (
            f"vocab={len(self.log_peak)}, labels={len(self.label_ids)}, "
            f"k={self.k}, tau={self.tau}, backend={self.backend!r}"
        )

    def _configure(
        self, per_token: Tensor, label_token_ids: LabelTokenIds, k: int | None, backend: str
    ) -> None:
        torch.nn.Module.__init__(self)
        if per_token.is_meta:
            raise ValueError("cannot prepare from a tensor on device meta: it holds no values")
        validation.check_backend(backend)
        self.backend = backend
        self.k = validation.checked_k(k, len(per_token))
        label_ids = validation.checked_label_ids(label_token_ids, len(per_token), per_token.device)
        with torch.inference_mode(False):  # or backward could not save the buffers
            self.register_buffer("label_ids", label_ids.clone())

    def _store(self, blocks: Iterator[Tensor], vocab: int) -> None:
        with torch.inference_mode(False):
            table = WeightTable.pack(blocks, vocab, len(self.label_ids), self.label_ids.device)
        for name, tensor in table._asdict().items():
            self.register_buffer(name, tensor)

    def _run(self, logits: Tensor, with_totals: bool) -> Result:
        table, ids = self._table(), buffers_of(self)["label_ids"]
        return registration.prepared(logits, table, ids, self.k, with_totals, self.backend)

    def _table(self) -> WeightTable:
        buffers = buffers_of(self)
        return WeightTable(buffers["log_peak"], buffers["tile_index"], buffers["tiles"])

    def _make_room_for(self, saved: dict[str, Any]) -> None:
        """Take on another module's sizes, and check the indices that the kernels trust."""
        validation.check_label_values(saved["label_ids"], len(self.log_peak))
        if (
            saved["tile_index"].shape != self.tile_index.shape
            or saved["label_ids"].shape[:-1] != self.label_ids.shape[:-1]
            or saved["tiles"].shape[1:] != (LABEL_TILE,)
            or not 0 <= saved["tile_index"].min() <= saved["tile_index"].max() < len(saved["tiles"])
            or any(saved[name].dtype != own.dtype for name, own in self.named_buffers())
        ):
            raise ValueError(f"the state_dict is damaged, or does not fit {self!r}")
        self.tiles = self.tiles.new_empty(saved["tiles"].shape)
        self.label_ids = self.label_ids.new_empty(saved["label_ids"].shape)

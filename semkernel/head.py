"""The prepared form: w(v, l) does not depend on the input, so it is computed once."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from semkernel.backends.base import Result
from semkernel.ops import validation
from semkernel.ops.module import TableModule
from semkernel.ops.weights import blocks_from_embeddings, blocks_from_weights
from semkernel.reference import LabelTokenIds


class Vote(NamedTuple):
    """What `SemanticSoftmax.vote` returns.

    Attributes:
        probs: `[..., L]`, as `SemanticSoftmax.forward` gives them.
        log_total: `[...]`, the log of s summed over the labels, with P the softmax of
            logits / temperature; `-inf` where nobody votes.
        logsumexp: `[...]`, of the whole row of logits / temperature.

    Examples:
        >>> import torch, semkernel as sk
        >>> vote = sk.SemanticSoftmax(torch.eye(4), [0, 1], tau=0).vote(torch.zeros(4))
        >>> vote.probs * vote.log_total.exp()  # s, before it is normalised
        tensor([0.2500, 0.2500])
    """

    probs: Tensor
    log_total: Tensor
    logsumexp: Tensor


def as_vote(result: Result) -> Vote:
    assert result.totals is not None
    log_total, logsumexp = result.totals.unbind(-1)
    return Vote(result.probs, log_total, logsumexp)


class SemanticSoftmax(TableModule):
    """Semantic Softmax for a fixed set of labels, as a `torch.nn.Module`: the prepared form.

    It computes the weights once, into a sparse table that its `state_dict` holds, with `k`, `tau`
    and `temperature`. It keeps no reference to the embeddings, and differentiates the logits only.
    `.to()` moves the table, but never casts it. `k` and `temperature` may be set between calls.

    Args:
        output_embeddings: `[V, d]`, the weight of the model's output head.
        label_token_ids: an id, or a list of ids, for each of the L labels.
        k, tau, temperature, backend: as for `semantic_softmax`.

    Raises:
        TypeError: an argument has the wrong type or dtype.
        ValueError: a value is out of range, an embedding is not finite, or a label's is zero.

    Examples:
        >>> import torch, semkernel as sk
        >>> embeddings = torch.tensor([[1, 0], [0, 1], [0.96, 0.28]])  # joy, anger, thrilled
        >>> prepared = sk.SemanticSoftmax(embeddings, [0, 1])
        >>> prepared(torch.tensor([0.1, 0.4, 0.5]).log())
        tensor([0.5556, 0.4444])
        >>> prepared.weights_of(torch.tensor(2))
        tensor([0.1600, 0.0000])
    """

    def __init__(
        self,
        output_embeddings: Tensor,
        label_token_ids: LabelTokenIds,
        *,
        k: int | None = 50,
        tau: float = 0.8,
        temperature: float = 1.0,
        backend: str = "auto",
    ) -> None:
        validation.check_embeddings(output_embeddings)
        self._configure(output_embeddings, k, temperature, backend)
        self.tau = validation.checked_tau(tau)
        embeddings, vocab = output_embeddings.detach(), len(output_embeddings)
        label_ids = validation.checked_label_ids(label_token_ids, vocab, embeddings.device)
        validation.check_label_values(label_ids, vocab, embeddings)
        self._store(blocks_from_embeddings(embeddings, label_ids, self.tau), vocab, label_ids)

    @classmethod
    def from_weights(
        cls,
        weights: Tensor,
        label_token_ids: LabelTokenIds | None = None,
        *,
        k: int | None = 50,
        temperature: float = 1.0,
        backend: str = "auto",
    ) -> Self:
        """Vote with a table of your own in place of the cosines.

        Args:
            weights: `[V, L]`, finite and non-negative.
            label_token_ids: each label's ids, whose constrained softmax a row gets if nobody votes.
                With `None` such a row gets even probabilities.
            k, temperature, backend: as for `semantic_softmax`.

        Returns:
            A `SemanticSoftmax` on the device of `weights`, whose `tau` is None.

        Raises:
            TypeError: an argument has the wrong type.
            ValueError: a weight is negative or not finite, or the columns do not match the labels.

        Examples:
            >>> import torch, semkernel as sk
            >>> weights = torch.tensor([[1, 0], [0, 1], [0.5, 0]])
            >>> sk.SemanticSoftmax.from_weights(weights, [0, 1])(torch.zeros(3))
            tensor([0.6000, 0.4000])
        """
        if not isinstance(weights, Tensor):
            raise TypeError(f"weights must be a torch.Tensor, got {type(weights).__name__}")
        if weights.dim() != 2 or weights.numel() == 0:
            raise ValueError(f"weights must have shape [V, L], got {tuple(weights.shape)}")
        prepared = cls.__new__(cls)
        prepared._configure(weights, k, temperature, backend)
        prepared.tau = None
        if label_token_ids is None:
            label_ids = torch.empty(weights.shape[1], 0, dtype=torch.int64, device=weights.device)
        else:
            label_ids = validation.checked_label_ids(label_token_ids, len(weights), weights.device)
            validation.check_label_values(label_ids, len(weights))
        if weights.shape[1] != len(label_ids):
            raise ValueError(
                f"weights has {weights.shape[1]} columns "
                f"but label_token_ids has {len(label_ids)} labels"
            )
        prepared._store(blocks_from_weights(weights.detach()), len(weights), label_ids)
        return prepared

    def forward(self, logits: Tensor) -> Tensor:
        """The labels' probabilities. Call the module itself, so that its hooks run.

        Args:
            logits: `[..., V]`, in float32, float16 or bfloat16.

        Returns:
            Float32 probabilities `[..., L]`.

        Raises:
            TypeError: `logits` has another dtype.
            ValueError: it has another width or device, or is past the limits of the backend named.
            BackendError: the backend named cannot be built or run.
        """
        return self._run(logits, with_totals=False).probs

    def vote(self, logits: Tensor) -> Vote:
        """The probabilities and their scale, at the cost of an exponential for each logit.

        Args:
            logits: `[..., V]`, as for `forward`.

        Returns:
            A `Vote`, in float32.

        Raises:
            TypeError, ValueError, BackendError: as for `forward`.
        """
        return as_vote(self._run(logits, with_totals=True))

    def weights_of(self, token_ids: Tensor) -> Tensor:
        """Look some tokens up in the table.

        Args:
            token_ids: integers `[...]`, each below V.

        Returns:
            w(v, l) as float32 `[..., L]`.
        """
        return self._table().lookup(self.label_ids)(token_ids).unscaled()

    def backend_in_use(self) -> str:
        """The backend that answers on the module's device, found by running one row.

        Returns:
            `"triton"`, `"cuda"`, `"cpu"` or `"torch"`.
        """
        return self._dispatcher().backend_in_use(self.k, self.backend)

    def extra_repr(self) -> str:
        """Gives the sizes and options, for `print`."""
        return (
            f"vocab={len(self.log_peak)}, labels={len(self.label_ids)}, "
            f"k={self.k}, tau={self.tau}, temperature={self.temperature}, backend={self.backend!r}"
        )

"""The top tokens' votes, from the kernel in either form, in units of a label's own token."""

import copy
import math
from dataclasses import dataclass
from itertools import chain
from typing import Literal

from torch import Tensor

from semkernel.head import SemanticSoftmax, Vote, as_vote
from semkernel.ops import validation
from semkernel.ops.dispatch import Dispatcher
from semkernel.ops.weights import CosineWeights
from semkernel.scoring.centred import centred_weights
from semkernel.scoring.recipe import Recipe
from semkernel.scoring.spellings import Spellings

Form = Literal["prepared", "fused"]


@dataclass
class _Fused:
    """The fused form behind `SemanticSoftmax`'s methods."""

    cosines: CosineWeights
    label_ids: Tensor
    k: int
    backend: str

    def vote(self, logits: Tensor) -> Vote:
        dispatcher = Dispatcher(self.cosines, self.label_ids)
        return as_vote(dispatcher.vote(logits, self.k, True, self.backend))

    def weights_of(self, token_ids: Tensor) -> Tensor:
        return self.cosines.lookup(self.label_ids)(token_ids).unscaled().float()

    def backend_in_use(self) -> str:
        return Dispatcher(self.cosines, self.label_ids).backend_in_use(self.k, self.backend)


class Neighbours:
    """Counts the top tokens' votes for the N labels that have own tokens."""

    def __init__(
        self, embeddings: Tensor, spellings: Spellings, recipe: Recipe, form: Form, backend: str
    ) -> None:
        k, tau = recipe.k, recipe.tau
        assert tau is not None
        self._tau, self._vocab = tau, len(embeddings)
        ids, counts_once = [ids for ids in spellings.own_tokens if ids], recipe.cap is not None
        self._kernel: SemanticSoftmax | _Fused
        if recipe.centred:  # in either form: the fused one would need a centred copy of the head
            # These count already: own tokens in full, and a path's first token along its path.
            silent = [*chain(*ids), *(spellings.paths if counts_once else ())]
            weights = centred_weights(embeddings, ids, tau, silent, counts_once)
            self._kernel = SemanticSoftmax.from_weights(weights, ids, k=k, backend=backend)
        elif form == "prepared":
            self._kernel = SemanticSoftmax(embeddings, ids, k=k, tau=tau, backend=backend)
        else:
            label_ids = validation.checked_label_ids(ids, self._vocab, embeddings.device)
            validation.check_label_values(label_ids, self._vocab, embeddings)
            cosines, k = CosineWeights.of(embeddings, tau), validation.checked_k(k, self._vocab)
            self._kernel = _Fused(cosines, label_ids, k, backend)

    def with_k(self, k: int | None) -> "Neighbours":
        """Gives a copy that shares these weights."""
        other = copy.copy(self)
        other._kernel = copy.copy(self._kernel)
        other._kernel.k = validation.checked_k(k, self._vocab)
        return other

    def vote(self, logits: Tensor) -> Vote:
        return self._kernel.vote(logits)

    def scores(self, vote: Vote) -> Tensor:
        """`[B, N]`, the log of each label's votes on the logits' scale; -inf if nobody votes."""
        # The kernel gives an own token the weight 1 - tau, which is divided out.
        scale = (vote.log_total + vote.logsumexp - math.log1p(-self._tau))[:, None]
        return (vote.probs.log() + scale).masked_fill(scale == -math.inf, -math.inf)

    def weights_of(self, tokens: Tensor) -> Tensor:
        """`[tokens, N]`: what each token's probability counts for, if it is among the top k."""
        return self._kernel.weights_of(tokens) / (1 - self._tau)

    def backend_in_use(self) -> str:
        return self._kernel.backend_in_use()

"""How evidence becomes a probability for each label."""

import copy
import math
from typing import NamedTuple

import torch
from torch import Tensor

from semkernel.ops import validation
from semkernel.scoring.evidence import Evidence
from semkernel.scoring.neighbours import Form, Neighbours
from semkernel.scoring.own_tokens import OwnTokens
from semkernel.scoring.recipe import Recipe
from semkernel.scoring.spellings import Spellings


class Terms(NamedTuple):
    tokens: Tensor  # [N]
    weights: Tensor  # [N, L]: what each token's probability counts for with each label


class Scorer:
    """Applies a recipe: a label's score adds up its own tokens, its neighbours and its paths.

    Scores are logs, in units of a label's own token.
    """

    def __init__(
        self,
        spellings: Spellings,
        embeddings: Tensor,
        recipe: Recipe,
        form: Form = "prepared",
        backend: str = "auto",
    ) -> None:
        if form not in ("prepared", "fused"):
            raise ValueError(f"form must be 'prepared' or 'fused', got {form!r}")
        validation.check_backend(backend)
        self.spellings, self.recipe = spellings, recipe
        self.own = OwnTokens(spellings.own_tokens, embeddings.device)
        self._neighbours = None
        if recipe.tau is not None and (ids := [ids for ids in spellings.own_tokens if ids]):
            self._neighbours = Neighbours(embeddings, ids, recipe, form, backend)

    def with_k(self, k: int | None) -> "Scorer":
        """The same weights with another number of voters."""
        other = copy.copy(self)
        other.recipe = self.recipe.with_k(k)
        other._neighbours = self._neighbours and self._neighbours.with_k(k)
        return other

    def probabilities(self, evidence: Evidence) -> Tensor:
        first = self.first_token_scores(evidence.log_probs)
        scores = first.logaddexp(evidence.log_paths.to(first.device))
        if self.recipe.softening:
            scores /= self.recipe.temperature(self.label_mass(evidence), scores.shape[1])[:, None]
        return scores.softmax(-1)

    def label_mass(self, evidence: Evidence) -> Tensor:
        """The probability that the model put on the labels' own spellings."""
        own = self.own.scores(evidence.log_probs)
        return own.exp().sum((1, 2)) + evidence.log_paths.to(own.device).exp().sum(-1)

    def first_token_scores(self, logits: Tensor) -> Tensor:
        """`[B, L]` on the scale of the logits."""
        logits = logits.to(self.own.device, torch.float32)
        own = self.own.scores(logits).logsumexp(-1)
        if self._neighbours is None:
            return own
        votes = self._for_every_label(self._neighbours.scores(logits), -math.inf)
        nobody_votes = votes.isneginf().all(-1, keepdim=True)
        return votes.logaddexp(own.where(self._adds_own_tokens(nobody_votes), -math.inf))

    def terms(self, top: Tensor) -> Terms:
        """The terms of `first_token_scores` for one row, given its top tokens."""
        if self._neighbours is None:
            return Terms(self.own.all, self.own.weights())
        top = top.to(self.own.device)
        votes = self._for_every_label(self._neighbours.weights_of(top), 0.0)
        own = self.own.weights() * self._adds_own_tokens(~votes.any())
        return Terms(torch.cat([self.own.all, top]), torch.cat([own, votes]))

    def backend_in_use(self) -> str:
        # Without neighbours there is no kernel.
        return "torch" if self._neighbours is None else self._neighbours.backend_in_use()

    def check_width(self, logits: Tensor) -> None:
        if logits.shape[-1] != self.spellings.vocab:
            raise ValueError(
                f"got scores for {logits.shape[-1]} tokens, but the model's head has "
                f"{self.spellings.vocab}; an assistant model must share the model's tokenizer"
            )

    def _adds_own_tokens(self, nobody_votes: Tensor) -> Tensor:
        """Where the own tokens are added to the neighbours' votes.

        Centred weights leave them out, so there always. The paper's weights count them among the
        voters, so there only in a row without any, which then gets the constrained softmax.
        """
        return nobody_votes | self.recipe.centred

    def _for_every_label(self, columns: Tensor, fill: float) -> Tensor:
        blank = columns.new_full((len(columns), len(self.spellings.names)), fill)
        return blank.index_copy(1, self.own.labels, columns)

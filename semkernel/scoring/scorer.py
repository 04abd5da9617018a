"""How evidence becomes a probability for each label."""

import copy
import math
from typing import NamedTuple

import torch
from torch import Tensor

from semkernel.ops import validation
from semkernel.scoring.evidence import Evidence, finite_or_nan, logsumexp_of
from semkernel.scoring.neighbours import Form, Neighbours
from semkernel.scoring.own_tokens import OwnTokens
from semkernel.scoring.recipe import Recipe
from semkernel.scoring.spellings import Spellings


class Terms(NamedTuple):
    tokens: Tensor  # [N]
    weights: Tensor  # [N, L]: what each token's probability counts for with each label


class Scored(NamedTuple):
    scores: Tensor  # [B, L]; their softmax is the labels' probabilities
    label_mass: Tensor  # [B]: the probability that the model put on the labels' own spellings
    logsumexp: Tensor  # [B]: what was taken off the logits


class _FirstToken(NamedTuple):
    """On the scale of the logits."""

    scores: Tensor  # [B, L]
    own: Tensor  # [B, L], without the neighbours
    logsumexp: Tensor | None  # [B], if a kernel has read the rows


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
        if recipe.tau is not None and any(spellings.own_tokens):
            self._neighbours = Neighbours(embeddings, spellings, recipe, form, backend)

    def with_recipe(self, recipe: Recipe) -> "Scorer":
        """Shares the weights, which must be that recipe's too."""
        other = copy.copy(self)
        other.recipe = recipe
        other._neighbours = self._neighbours and self._neighbours.with_k(recipe.k)
        return other

    def score(self, evidence: Evidence) -> Scored:
        """It reads each row once."""
        logits, paths = evidence.logits.to(self.own.device), evidence.log_paths.to(self.own.device)
        first = self._first_token(logits)
        if evidence.is_normalised:
            logsumexp = paths.new_zeros(len(paths))
        elif first.logsumexp is None:
            logsumexp = logsumexp_of(logits)
        else:
            logsumexp = finite_or_nan(first.logsumexp)
        shift = logsumexp[:, None]
        label_mass = (first.own.logaddexp(paths) - shift).exp().sum(-1)
        return Scored(first.scores.logaddexp(paths) - shift, label_mass, logsumexp)

    def first_token_scores(self, logits: Tensor) -> Tensor:
        """`[B, L]` on the scale of the logits."""
        return self._first_token(logits.to(self.own.device, torch.float32)).scores

    def _first_token(self, logits: Tensor) -> _FirstToken:
        own = self.own.scores(logits).logsumexp(-1)
        if self._neighbours is None:
            return _FirstToken(own, own, None)
        votes, logsumexp = self._neighbours.scores(logits)
        votes = self._for_every_label(votes, -math.inf)
        if self.recipe.cap is not None:
            # Or a common token that is faintly like one label would outweigh every own token.
            votes = votes.minimum(own + math.log(self.recipe.cap))
        nobody_votes = votes.isneginf().all(-1, keepdim=True)
        scores = votes.logaddexp(own.where(self._adds_own_tokens(nobody_votes), -math.inf))
        return _FirstToken(scores, own, logsumexp)

    def terms(self, probs: Tensor, top: Tensor) -> Terms:
        """The terms of `first_token_scores` for one row's `[V]` probabilities and top tokens."""
        if self._neighbours is None:
            return Terms(self.own.all, self.own.weights())
        probs, top = probs.to(self.own.device), top.to(self.own.device)
        votes = self._for_every_label(self._neighbours.weights_of(top), 0.0)
        own = self.own.weights() * self._adds_own_tokens(~votes.any())
        if self.recipe.cap is not None:
            allowed, cast = self.recipe.cap * probs[self.own.all] @ own, probs[top] @ votes
            votes = votes * torch.where(cast > allowed, allowed / cast, 1.0)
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

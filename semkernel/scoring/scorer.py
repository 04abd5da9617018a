"""How evidence becomes a probability for each label."""

import copy
import math
from typing import NamedTuple

import torch
from torch import Tensor

from semkernel.backends.pytorch import top_tokens
from semkernel.errors import InputError
from semkernel.head import Vote
from semkernel.ops import validation
from semkernel.scoring.evidence import Evidence, finite_or_nan, logsumexp_of, narrowed
from semkernel.scoring.neighbours import Form, Neighbours
from semkernel.scoring.own_tokens import OwnTokens
from semkernel.scoring.recipe import Recipe
from semkernel.scoring.spellings import Spellings


class LabelScores(NamedTuple):
    """A recipe's result for B rows."""

    scores: Tensor  # [B, L]; their softmax is the labels' probabilities
    label_mass: Tensor  # [B]: the probability that the model put on the labels' own spellings
    logsumexp: Tensor  # [B]: what was taken off the logits


class Reading(NamedTuple):
    """All that own tokens and neighbours need of the logits, which can then be let go."""

    own: Tensor  # [B, N] on the logits' scale, for the labels that have own tokens
    shares: Tensor  # [B, N] and [B], the kernel's `Vote`; unused without neighbours
    log_total: Tensor
    logsumexp: Tensor  # [B]


class Voters(NamedTuple):
    """The T tokens that count in one row."""

    tokens: Tensor  # [T]
    weights: Tensor  # [T, L]
    amounts: Tensor  # [T, L], in proportion to what each adds to the label's score
    of_paths: Tensor  # [L], the same for all of a label's paths


def check_form(form: str, backend: str) -> None:
    if form not in ("prepared", "fused"):
        raise InputError(f"form must be 'prepared' or 'fused', got {form!r}")
    validation.check_backend(backend)


class Scorer:
    """Applies a recipe: a label's score adds up its own tokens, its neighbours and its paths.

    Scores are logs, in units of a label's own token. A tempered recipe has no neighbours here: its
    vote is `TemperedScorer`'s, or the open prompt's.
    """

    def __init__(
        self,
        spellings: Spellings,
        embeddings: Tensor,
        recipe: Recipe,
        form: Form = "prepared",
        backend: str = "auto",
    ) -> None:
        check_form(form, backend)
        self.spellings, self.recipe = spellings, recipe
        self.own = OwnTokens(spellings.own_tokens, embeddings.device)
        self.neighbours = None
        if recipe.tau is not None and not recipe.is_tempered and any(spellings.own_tokens):
            self.neighbours = Neighbours(embeddings, spellings, recipe, form, backend)

    def with_recipe(self, recipe: Recipe) -> "Scorer":
        """Gives a copy that shares these weights, which must be that recipe's too."""
        other = copy.copy(self)
        other.recipe = recipe
        other.neighbours = self.neighbours and self.neighbours.with_k(recipe.k)
        return other

    def score(self, evidence: Evidence) -> LabelScores:
        """Scores the labels, reading each row of logits once."""
        reading = self.read(evidence.logits, evidence.is_normalised)
        return self.score_reading(reading, evidence.log_paths, evidence.is_normalised)

    def within_reach(self, logits: Tensor) -> Tensor:
        """Moves logits to the head's device, in a type that the kernels take."""
        return narrowed(logits).to(self.own.device)

    def read(self, logits: Tensor, is_normalised: bool = False) -> Reading:
        """Takes from logits `[B, V]` all that a score needs of the first token."""
        logits = logits.to(self.own.device)
        own = self.own.totals(logits)
        if self.neighbours is not None:
            return Reading(own, *self.neighbours.vote(logits))
        logsumexp = own.new_zeros(len(own)) if is_normalised else logsumexp_of(logits)
        return Reading(own, own, logsumexp, logsumexp)

    def score_reading(
        self, reading: Reading, log_paths: Tensor, is_normalised: bool = False
    ) -> LabelScores:
        """Adds the longer spellings to a `Reading`, and normalises it into the labels' scores."""
        paths = log_paths.to(self.own.device)
        first, own = (
            self.own.for_every_label(each, -math.inf)
            for each in (self._first_token_scores(reading), reading.own)
        )
        logsumexp = paths.new_zeros(len(paths)) if is_normalised else reading.logsumexp
        shift = finite_or_nan(logsumexp)[:, None]
        label_mass = (own.logaddexp(paths) - shift).exp().sum(-1)
        return LabelScores(first.logaddexp(paths) - shift, label_mass, shift[:, 0])

    def voters(self, evidence: Evidence) -> Voters:
        """Lists the tokens that count in one row of log-probabilities."""
        tokens, weights = (each.cpu() for each in self._token_weights(evidence.logits))
        probs = evidence.logits[0].cpu()[tokens].double().exp()
        of_paths = evidence.log_paths[0].cpu().double().exp()
        return Voters(tokens, weights, probs[:, None] * weights, of_paths)

    def _first_token_scores(self, reading: Reading) -> Tensor:
        """Adds up own tokens and neighbours: `[B, N]`, on the logits' scale."""
        if self.neighbours is None:
            return reading.own
        return torch.logaddexp(*self._rule(reading.own, self._votes(reading)))

    def _token_weights(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Lists the tokens that count in one row `[1, V]`, and each one's weight for each label."""
        if self.neighbours is None:
            return self.own.all, self.own.weights()
        vocab, reading = logits.shape[1], self.read(logits)
        top = top_tokens(logits, min(self.recipe.k or vocab, vocab))[0].to(self.own.device)
        whole = reading.own, self._votes(reading)
        of_own, of_votes = (
            self.own.for_every_label((counted - each).exp().nan_to_num(), 0.0)
            for counted, each in zip(self._rule(*whole), whole, strict=True)
        )
        votes = self.own.for_every_label(self.neighbours.weights_of(top), 0.0)
        weights = torch.cat([self.own.weights() * of_own, votes * of_votes])
        return torch.cat([self.own.all, top]), weights

    def _rule(self, own: Tensor, votes: Tensor) -> tuple[Tensor, Tensor]:
        """The rule for the vote: what counts of each label's own tokens, and of its neighbours."""
        if self.recipe.cap is not None:
            # Or a common token that is faintly like one label would outweigh every own token.
            votes = votes.minimum(own + math.log(self.recipe.cap))
        if not self.recipe.centred:
            # In the paper own tokens are among the voters. They count by themselves only in a row
            # where nobody votes, which so gets the constrained softmax.
            own = own.where(votes.isneginf().all(-1, keepdim=True), -math.inf)
        return own, votes

    def _votes(self, reading: Reading) -> Tensor:
        assert self.neighbours is not None
        return self.neighbours.scores(Vote(*reading[1:]))

    def backend_in_use(self) -> str:
        # Without neighbours there is no kernel.
        return "torch" if self.neighbours is None else self.neighbours.backend_in_use()

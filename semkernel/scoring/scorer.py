"""How evidence becomes a probability for each label."""

import copy
import math
from typing import Literal

import torch
from torch import Tensor

from semkernel import arguments, backends, ops
from semkernel.head import SemanticSoftmax
from semkernel.scoring import centred
from semkernel.scoring.evidence import Evidence
from semkernel.scoring.recipe import Recipe
from semkernel.scoring.spellings import Spellings

Form = Literal["prepared", "fused"]


class Scorer:
    """Applies a recipe through the kernels. Scores are logs, in units of a label's own token."""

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
        arguments.check_backend(backend)
        self.spellings, self.recipe, self._backend = spellings, recipe, backend
        device = embeddings.device

        own = spellings.own_tokens
        width = max(1, *map(len, own))
        padded = torch.tensor([ids + [-1] * (width - len(ids)) for ids in own], device=device)
        self._own_ids, self._is_padding = padded.clamp(min=0), padded < 0
        # Labels that are all paths gather no neighbours, so the operator does not see them.
        self._voted_for = torch.tensor([i for i, ids in enumerate(own) if ids]).to(padded)

        self.head: SemanticSoftmax | None = None
        self._fused: tuple[Tensor, Tensor] | None = None
        if recipe.tau is not None and (ids := [ids for ids in own if ids]):
            if form == "fused":
                if recipe.centred:
                    embeddings, ids = centred.with_stand_ins(embeddings, ids)
                label_ids = arguments.checked_label_ids(ids, len(embeddings), device)
                arguments.check_label_values(label_ids, len(embeddings), embeddings)
                self._fused = embeddings, label_ids
            elif recipe.centred:
                weights = centred.neighbour_weights(embeddings, ids, recipe.tau)
                self.head = SemanticSoftmax.from_weights(weights, ids, k=recipe.k, backend=backend)
            else:
                self.head = SemanticSoftmax(
                    embeddings, ids, k=recipe.k, tau=recipe.tau, backend=backend
                )

    def with_k(self, k: int | None) -> "Scorer":
        """The same weights with another number of voters."""
        other = copy.copy(self)
        other.recipe, other.head = self.recipe.with_k(k), copy.copy(self.head)
        if other.head is not None:
            other.head.k = arguments.checked_k(k, self.spellings.vocab)
        return other

    def probabilities(self, evidence: Evidence) -> Tensor:
        first = self.first_token_scores(evidence.log_probs)
        scores = first.logaddexp(evidence.log_paths.to(first.device))
        if self.recipe.softening:
            scores /= self.recipe.temperature(self.label_mass(evidence), scores.shape[1])[:, None]
        return scores.softmax(-1)

    def label_mass(self, evidence: Evidence) -> Tensor:
        """The probability that the model put on the labels' own spellings."""
        own = self.own_scores(evidence.log_probs)
        return own.exp().sum((1, 2)) + evidence.log_paths.to(own.device).exp().sum(-1)

    def first_token_scores(self, logits: Tensor) -> Tensor:
        """`[B, L]` on the scale of the logits: the votes, or without any the labels' own tokens."""
        logits = self._on_device(logits)
        own = self.own_scores(logits).logsumexp(-1)
        if self.recipe.tau is None or len(self._voted_for) == 0:
            return own
        probs, log_total, logsumexp = self._vote(logits)
        scale = (log_total + logsumexp - math.log1p(-self.recipe.tau))[:, None]
        votes = torch.full_like(own, -math.inf).index_copy(1, self._voted_for, probs.log() + scale)
        if self.recipe.centred:
            votes = votes.logaddexp(own)
        return own.where(scale == -math.inf, votes)

    def own_scores(self, logits: Tensor) -> Tensor:
        """`[B, L, T]`, the logits of each label's own tokens, padded with -inf."""
        return self._on_device(logits)[:, self._own_ids].masked_fill(self._is_padding, -math.inf)

    def weights_of(self, tokens: Tensor) -> Tensor:
        """`[N, L]`: what each token's probability counts for with each label, if it votes."""
        tokens = tokens.to(self._own_ids.device)
        if self.head is None or self.recipe.tau is None:
            return self.is_own(tokens).float()
        weights = self.head.weights_of(tokens) / (1 - self.recipe.tau)
        blank = weights.new_zeros(len(tokens), len(self._own_ids))
        return blank.index_copy(1, self._voted_for, weights)

    def voters(self, top: Tensor) -> tuple[Tensor, Tensor]:
        """Given a row's top tokens: those that count, `[N]`, and their weights, `[N, L]`."""
        own = self._own_ids[~self._is_padding]
        if self.head is None or not (weights := self.weights_of(top)).any():
            return own, self.is_own(own).float()
        if not self.recipe.centred:
            return top, weights
        return torch.cat([own, top.to(own)]), torch.cat([self.is_own(own), weights])

    def is_own(self, tokens: Tensor) -> Tensor:
        tokens = tokens.to(self._own_ids.device)
        return ((tokens[:, None, None] == self._own_ids) & ~self._is_padding).any(-1)

    def _vote(self, logits: Tensor) -> tuple[Tensor, ...]:
        if self.head is not None:
            return self.head.vote(logits)
        assert self._fused is not None
        assert self.recipe.tau is not None
        vocab = len(self._fused[0])
        if n_stand_ins := vocab - logits.shape[1]:
            logits = torch.nn.functional.pad(logits, (0, n_stand_ins), value=-math.inf)
        k = arguments.checked_k(self.recipe.k, vocab)
        probs, totals = ops.fused_vote(
            logits, *self._fused, k, self.recipe.tau, True, self._backend
        )
        assert totals is not None
        return probs, *totals.unbind(-1)

    def backend_in_use(self) -> str:
        if self.head is not None:
            return self.head.backend_in_use()
        if self._fused is None:
            return "torch"  # no neighbours, so no kernel
        embeddings, label_ids = self._fused
        row = embeddings.new_zeros(1, len(embeddings))
        k = arguments.checked_k(self.recipe.k, len(embeddings))
        inputs = row, embeddings, label_ids, k, 0.0, False
        shape = len(embeddings), k, len(label_ids)
        return backends.run(self._backend, row.device, *shape, lambda b: b.fused(*inputs))[0]

    def check_width(self, logits: Tensor) -> None:
        if logits.shape[-1] != self.spellings.vocab:
            raise ValueError(
                f"got scores for {logits.shape[-1]} tokens, but the model's head has "
                f"{self.spellings.vocab}; an assistant model must share the model's tokenizer"
            )

    def _on_device(self, logits: Tensor) -> Tensor:
        return logits.to(self._own_ids.device, torch.float32)

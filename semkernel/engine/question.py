"""A question: prompts, labels, a rule for the vote and a correction."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from semkernel._utils.arrays import Floats
from semkernel.engine import pooling
from semkernel.engine.correction import Correction
from semkernel.engine.open_prompt import OpenPrompt
from semkernel.engine.prompt import Prompt
from semkernel.engine.records import Layout
from semkernel.scoring.evidence import Evidence
from semkernel.scoring.paths import DEFAULT_PRUNE, NO_PATHS
from semkernel.scoring.scorer import Scorer


@dataclass(frozen=True, eq=False)
class Question:
    """What the engine asks about a record. It never changes, so threads may share it.

    Attributes:
        listed: the prompts that are averaged. With `multi_label` there is a list of them for each
            label, which is answered with no or yes; otherwise there is one list.
        open_prompt: pooled with the first of those, if the recipe gives it any weight.
        answers_cut_texts: False where the context is shorter than the one that it was fitted with.
    """

    labels: list[Any]
    listed: list[list[Prompt]]
    scorer: Scorer
    open_prompt: OpenPrompt | None = None
    multi_label: bool = False
    prune: float = DEFAULT_PRUNE
    layout: Layout = field(default_factory=Layout)
    correction: Correction = field(default_factory=Correction)
    min_confidence: float = 0.0
    answers_cut_texts: bool = True

    def prompts(self, label: int | None = None) -> list[Prompt]:
        """Lists every prompt that is asked; or with `multi_label`, those about one label."""
        chosen = self.listed if label is None else [self.listed[label if self.multi_label else 0]]
        prompts = [prompt for each in chosen for prompt in each]
        return [*prompts, self._open.prompt] if self._open else prompts

    def prune_after(self, prompt: Prompt) -> float:
        return NO_PATHS if self._open and prompt is self._open.prompt else self.prune

    def score(self, prompt: Prompt, evidence: Evidence) -> tuple[Tensor, Tensor, Evidence]:
        """Gives the labels' scores after a prompt, their mass, and the evidence that counted."""
        scores, label_mass, logsumexp = self.scorer.score(evidence)
        if self._open and prompt is self._open.prompt:
            evidence = evidence.above_rank(self._open.rank, logsumexp)
            scores = self.scorer.score(evidence).scores
        return scores.cpu(), label_mass.cpu(), evidence

    def contributions(self, scores: Tensor) -> Tensor:
        """Turns scores `[prompts, N, L]` into the log of what each prompt adds to each label."""
        if self._open is None:
            return pooling.averaged(scores)
        prior, weight = torch.tensor(self._open.prior), self.scorer.recipe.open_weight
        has_own_token = torch.tensor(list(map(bool, self.scorer.spellings.own_tokens)))
        return pooling.with_open(scores[0], scores[-1], prior, has_own_token, weight)

    def probs(self, scores: Tensor, label_mass: Tensor) -> Floats:
        """Pools the results of `prompts()` into probabilities `[N, L]`, before the correction."""
        recipe, found = self.scorer.recipe, []
        parts = (each.chunk(len(self.listed)) for each in (scores, label_mass))
        for own_scores, own_mass in zip(*parts, strict=True):
            pooled = self.contributions(own_scores).logsumexp(0)
            if recipe.softening:
                pooled /= recipe.temperature(own_mass[0], pooled.shape[1])[:, None]
            found.append(pooled.softmax(-1))
        return (torch.stack(found, 1)[..., 1] if self.multi_label else found[0]).numpy()

    @property
    def _open(self) -> OpenPrompt | None:
        return self.open_prompt if self.scorer.recipe.open_weight else None

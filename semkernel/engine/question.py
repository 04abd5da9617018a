"""A question: prompts, labels, a rule for the vote and a correction."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from semkernel._utils.arrays import Floats
from semkernel.engine import earlier, pooling
from semkernel.engine.correction import Correction
from semkernel.engine.open_prompt import OpenVote
from semkernel.engine.pooling import Opinion
from semkernel.engine.prompt import Prompt
from semkernel.engine.records import Layout
from semkernel.engine.shortlist import Shortlist
from semkernel.engine.similarity import Similarity
from semkernel.scoring.evidence import Evidence
from semkernel.scoring.paths import DEFAULT_PRUNE
from semkernel.scoring.recipe import Recipe
from semkernel.scoring.scorer import Scorer, Voters
from semkernel.scoring.spellings import Spellings

_OF_THE_OPEN_PROMPT = (
    "open_prompt",
    "open_vote",
    "open_prior",
    "shortlist",
    "after_text",
    "as_given",
)


class AsGiven(NamedTuple):
    """The prompts that list every label as it was given, with the spellings that follow them."""

    listed: list[list[Prompt]]
    spellings: Spellings


@dataclass(frozen=True, eq=False)
class Question:
    """What the engine asks about a record. It never changes, so threads may share it.

    Attributes:
        listed: the prompts that are averaged. With `multi_label` there is a list of them for each
            label, which is answered with no or yes; otherwise there is one list.
        open_prompt: one that lists no labels. Its `open_vote` is pooled with those.
        open_prior: in place of that vote, for a classifier that 0.2 saved.
        shortlist: words the listed prompt for each text, once the opinions are known.
        after_text: the listed prompt for long texts, which begins as the open prompt does.
        long_text: the bytes from which a text is long.
        all_long: in place of that. A fit has one wording for all texts, as each has its own bias.
        as_given: what other methods ask, where `listed` is worded to go with the open prompt.
        other: the place of the label for texts that fit no other.
        listed_bias: `[L]`, taken off the scores after a listed prompt.
        answers_cut_texts: False where the context is shorter than the one that it was fitted with.
    """

    labels: list[Any]
    listed: list[list[Prompt]]
    scorer: Scorer
    open_prompt: Prompt | None = None
    open_vote: OpenVote | None = None
    open_prior: list[float] | None = None
    similarity: Similarity | None = None
    shortlist: Shortlist | None = None
    after_text: Prompt | None = None
    long_text: int = 0
    all_long: bool | None = None
    as_given: AsGiven | None = None
    other: int | None = None
    listed_bias: Tensor | None = None
    multi_label: bool = False
    prune: float = DEFAULT_PRUNE
    layout: Layout = field(default_factory=Layout)
    correction: Correction = field(default_factory=Correction)
    min_confidence: float = 0.0
    answers_cut_texts: bool = True

    def spellings_for(self, recipe: Recipe) -> Spellings:
        """Gives the labels' spellings that are scored under a recipe."""
        return (self.scorer if recipe.open_weight else self.as_given or self.scorer).spellings

    def scored_by(self, scorer: Scorer) -> "Question":
        """Gives a copy with another scorer, without the parts that its recipe has no use for."""
        found = replace(self, scorer=scorer)
        if not scorer.recipe.open_weight:
            unused: dict[str, Any] = dict.fromkeys(_OF_THE_OPEN_PROMPT)
            found = replace(found, listed=(self.as_given or self).listed, **unused)
        return found if scorer.recipe.is_tempered else replace(found, similarity=None)

    def prompts(self, label: int | None = None) -> list[Prompt]:
        """Lists every prompt that is asked; or with `multi_label`, those about one label."""
        chosen = self.listed if label is None else [self.listed[label if self.multi_label else 0]]
        return [*chain(*chosen), *filter(None, [self.open_prompt])]

    def listed_for(self, text: str, prompt: Prompt) -> Prompt:
        """Gives a listed prompt in the wording that suits a text."""
        if self.after_text is None:
            return prompt
        is_long = self.are_long([text]) if self.all_long is None else self.all_long
        return self.after_text if is_long else prompt

    def are_long(self, texts: Iterable[str]) -> bool:
        """Whether the texts are long on average, not counting empty ones."""
        return sum(len(text.encode()) - self.long_text for text in texts if text) >= 0

    def followed(self) -> Spellings:
        """Gives the spellings to score after a listed prompt.

        Beside the open prompt's vote, a label's start is enough.
        """
        spellings = self.scorer.spellings
        return spellings.among(range(len(spellings.names))) if self.open_vote else spellings

    @cached_property
    def no_spellings(self) -> Spellings:
        """No spellings at all, for the open prompt, where only the first token counts."""
        return self.scorer.spellings.among(())

    def score(self, prompt: Prompt, evidence: Evidence) -> tuple[Tensor, Tensor]:
        """Gives the labels' scores `[B, L]` after a prompt, and the label mass `[B]`.

        After the open prompt, the scores are the labels' votes.
        """
        scores, label_mass, logsumexp = self.scorer.score(evidence)
        if prompt is self.open_prompt and self.open_vote:
            scores = self.open_vote.vote.of_logits(evidence.logits, logsumexp)
        elif prompt is self.open_prompt:
            scores = self.scorer.score(earlier.above_rank(evidence)).scores
        both = torch.column_stack([scores, label_mass]).cpu()
        bias = None if prompt is self.open_prompt else self.listed_bias
        return both[:, :-1] - (0 if bias is None else bias), both[:, -1]

    def voters(self, prompt: Prompt, evidence: Evidence) -> Voters:
        """Lists the tokens behind `score`, for one row of log-probabilities."""
        if prompt is not self.open_prompt:
            return self.scorer.voters(evidence)
        if self.open_vote is None:
            return self.scorer.voters(earlier.above_rank(evidence))
        return self.open_vote.vote.voters(evidence.logits)

    def opinions(self, scores: Tensor, vectors: Tensor) -> list[Opinion]:
        """Gives the opinions of the open prompt's vote and of the encoder, where there are any.

        `scores` is `[prompts, N, L]`, and `vectors` the encoder's `[N, d]`.
        """
        voted = [self.open_vote.opinion(scores[-1])] if self.open_vote else []
        return voted + ([self.similarity.opinion(vectors)] if self.similarity else [])

    def contributions(self, scores: Tensor, vectors: Tensor) -> Tensor:
        """Gives the log of what each prompt, then any encoder, then `other` adds to each label."""
        if self.open_prior:
            return earlier.with_open(scores, self.open_prior, self.scorer)
        if not (opinions := self.opinions(scores, vectors)):
            return pooling.averaged(scores)
        listed = scores[:-1] if self.open_prompt else scores
        shortlists = self.shortlist.of(opinions) if self.shortlist else None
        return pooling.with_opinions(listed, opinions, shortlists, self.other)

    def probs(self, scores: Tensor, label_mass: Tensor, vectors: Tensor) -> Floats:
        """Pools the results of `prompts()` into probabilities `[N, L]`, before the correction."""
        found, parts = [], (each.chunk(len(self.listed)) for each in (scores, label_mass))
        for own_scores, own_mass in zip(*parts, strict=True):
            pooled = self.contributions(own_scores, vectors).logsumexp(0)
            if softening := self.scorer.recipe.softening:
                pooled = earlier.softened(pooled, own_mass[0], softening)
            found.append(pooled.softmax(-1))
        return (torch.stack(found, 1)[..., 1] if self.multi_label else found[0]).numpy()

    def backend_in_use(self) -> str:
        return (self.open_vote.vote.kernel if self.open_vote else self.scorer).backend_in_use()

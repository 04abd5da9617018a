"""The prompt that lists no labels, and the vote on the model's answer to it.

There the model says "baseball" where the label is `sports`, and no list can bias it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from semkernel.engine.pooling import Opinion
from semkernel.engine.prompt import Prompt
from semkernel.engine.shortlist import LENGTH, MOST_LISTED
from semkernel.models.responses import ANY_NOUN, NO_TEXT, OPEN_ANSWER_START, OPEN_TEMPLATE
from semkernel.models.source import Source
from semkernel.scoring.own_tokens import OwnTokens
from semkernel.scoring.spellings import Spellings
from semkernel.scoring.tempered import TemperedVote
from semkernel.scoring.vote_table import Responses

# The first is taken when nothing tells them apart.
NOUNS = ("topic", "emotion", "sentiment", "tone", "language", "intent", "genre")
_NOUN_FLOOR = 1e-6  # so that one label that the model never says does not decide the noun
# These were chosen on the benchmark's design tasks; the last with a third of their labels withheld.
_SHARPNESS, _LABELS_TO_HALVE_BIAS, _MATCH_SLOPE = 4, 24, 1.2
# The log of how many more votes a label gets from its own texts than from others'. Models that
# follow instructions reach 1 to 3, and one that answers alike whatever the text has 0.2.
_TELLS_APART = 0.8


@dataclass
class OpenWording:
    """The open prompt as it is saved.

    Attributes:
        listing: follows `template` to make a listed prompt that begins alike, so that a causal
            model reads the text once for both.
        long_text: the bytes from which that is asked. For a shorter text the usual one is about as
            quick, as its list is in the prefix cache.
        shortlisting: the same for a shortlist, and for every text, since no cache has its list.
    """

    template: str
    answer_start: str
    listing: str = "\n\nAnswer with one of these labels: {labels}."
    long_text: Annotated[int, Field(ge=0)] = 400
    shortlisting: str = "\n\nLabels: {labels}."

    @classmethod
    def about(cls, noun: str) -> "OpenWording":
        """Words the open prompt that asks for a text's `noun`, such as its topic."""
        filled = {"noun": noun, "text": "{text}"}
        return cls(OPEN_TEMPLATE.format(**filled), OPEN_ANSWER_START.format(**filled))


def request_for(spellings: Spellings) -> tuple[str, str]:
    """Gives the words that follow a user's question in place of a list, and the answer's start."""
    if _are_mostly_words(spellings):
        return "Answer with one word.", "Answer:"
    return f"Answer with one {ANY_NOUN}.", f"{ANY_NOUN.title()}:"


def choose(
    source: Source, spellings: Spellings, build: Callable[[str, str], Prompt]
) -> OpenWording:
    """Finds the noun after which the labels are likeliest, if a model would say them at all."""
    if not _are_mostly_words(spellings):
        return OpenWording.about(ANY_NOUN)
    worded = list(map(OpenWording.about, NOUNS))
    prompts = [build(each.template, each.answer_start).encode(NO_TEXT).ids for each in worded]
    own = OwnTokens(spellings.own_tokens, torch.device("cpu"))
    probs = own.totals(source.first_tokens(prompts, spellings)).double().exp().nan_to_num()
    return worded[int((probs + _NOUN_FLOOR).log().mean(1).argmax())]


def _are_mostly_words(spellings: Spellings) -> bool:
    return 2 * sum(map(bool, spellings.own_tokens)) >= len(spellings.names)


class OpenVote:
    """Turns the votes after the open prompt into an opinion.

    The labels' own texts are one of each class, whatever the user's texts are, so they show each
    label's bias. Its votes are divided by those that it gets from the other labels' texts, and by
    those from its own, which lifts a label that the model is loath to say. With many labels these
    show mostly which labels are alike, and count for less.
    """

    def __init__(self, vote: TemperedVote, responses: Responses, weight: float) -> None:
        self.vote = vote
        self._has_texts = torch.tensor(list(map(bool, responses.labels)), device="cpu")
        logs = self._logs(vote.of_responses(responses.labels))[self._has_texts]
        n_labels, self._from_own, self._usual = len(logs), logs.diag(), logs.mean(0)
        from_others = (logs.sum(0) - self._from_own) / max(1, n_labels - 1)
        self._bias = (from_others + self._from_own) / (1 + n_labels / _LABELS_TO_HALVE_BIAS)
        # The more labels a prompt lists, the more they mislead.
        n_listed = n_labels if len(responses.labels) <= MOST_LISTED else LENGTH
        self._weight, self._by_chance = weight * max(1, n_listed - 1) ** 2, 0.0
        if n_labels > 1:
            apart = float((self._from_own - from_others).mean()) / _TELLS_APART
            self._weight *= min(1, max(apart, 0.01)) ** 3
        if responses.unrelated:
            unrelated = self._logs(vote.of_responses(responses.unrelated))
            self._by_chance = float((unrelated - self._usual).amax(1).median())

    def opinion(self, votes: Tensor) -> Opinion:
        """Turns votes `[N, L]` into debiased probabilities, times their weight in the pool.

        The weight grows as some label comes near to the votes that its own texts get.
        """
        logs, weighted = self._logs(votes), torch.zeros_like(votes)
        reach = (votes[:, self._has_texts] / self._from_own.exp()).amax(1, keepdim=True)
        weight = self._weight * reach.clamp(min=1e-4) ** 3
        weighted[:, self._has_texts] = weight * (_SHARPNESS * (logs - self._bias)).softmax(1)
        return Opinion(weighted, _MATCH_SLOPE * ((logs - self._usual).amax(1) - self._by_chance))

    def _logs(self, votes: Tensor) -> Tensor:
        return (votes[:, self._has_texts] + self.vote.floor).log()

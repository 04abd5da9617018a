"""The prompt that lists no labels, and the vote on the model's answer to it.

There the model says "baseball" where the label is `sports`, and no list can bias it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from semkernel.engine.pooling import Opinion
from semkernel.engine.prompt import Prompt
from semkernel.models.responses import ANY_NOUN, NO_TEXT, OPEN_ANSWER_START, OPEN_TEMPLATE
from semkernel.models.source import Source
from semkernel.scoring.own_tokens import OwnTokens
from semkernel.scoring.spellings import Spellings
from semkernel.scoring.tempered import TemperedVote
from semkernel.scoring.vote_table import Responses

# The first is taken when nothing tells them apart.
NOUNS = ("topic", "emotion", "sentiment", "tone", "language", "intent", "genre")
_NOUN_FLOOR = 1e-6  # so that one label that the model never says does not decide the noun
_MATCH_SLOPE = 0.55  # fitted with a third of some tasks' labels withheld


@dataclass
class OpenWording:
    """The open prompt as it is saved."""

    template: str
    answer_start: str

    @classmethod
    def about(cls, noun: str) -> "OpenWording":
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
    the root of those from its own, which lifts a label that the model is loath to say.
    """

    def __init__(self, vote: TemperedVote, responses: Responses, weight: float) -> None:
        self.vote, self._weight = vote, weight
        has_texts = torch.tensor(list(map(bool, responses.labels)))
        logs = (vote.of_responses(responses.labels) + vote.floor).log()[has_texts][:, has_texts]
        from_others = (logs.sum(0) - logs.diag()) / max(1, len(logs) - 1)
        self._bias = torch.full((len(has_texts),), math.inf, dtype=torch.float32, device="cpu")
        self._bias[has_texts] = from_others + logs.diag() / 2
        self._by_chance = 0.0
        if responses.unrelated:
            unrelated = self._scores(vote.of_responses(responses.unrelated))
            self._by_chance = float(unrelated.amax(1).median())

    def opinion(self, votes: Tensor) -> Opinion:
        """Its weight is the sum of the votes `[N, L]`, so it is small where few tokens voted."""
        scores, weight = self._scores(votes), self._weight * votes.sum(1, keepdim=True) + 1e-6
        return Opinion(
            weight * scores.softmax(1), _MATCH_SLOPE * (scores.amax(1) - self._by_chance)
        )

    def _scores(self, votes: Tensor) -> Tensor:
        return self.vote.temperature * ((votes + self.vote.floor).log() - self._bias)

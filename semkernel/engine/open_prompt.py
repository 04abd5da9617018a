"""The second prompt of `method="auto"`, which lists no labels and so cannot be biased by a list."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import torch
from pydantic import Field

from semkernel.engine.prompt import Prompt
from semkernel.models.source import Source
from semkernel.scoring.own_tokens import OwnTokens
from semkernel.scoring.spellings import Spellings

# The first is taken when nothing tells them apart.
NOUNS = ("topic", "emotion", "sentiment", "tone", "language", "intent", "genre")
# Further down, a word's probability shows how common it is more than how well it fits.
_RANK = 50
_NO_TEXT = "..."
_NOUN_FLOOR = 1e-6  # so that one label that the model never says does not decide the noun
_PRIOR_FLOOR = 1e-4  # nor has its probability magnified without bound


@dataclass
class OpenWording:
    """The open prompt as it is saved."""

    template: str
    answer_start: str
    prior: list[float]  # each label's probability when there is no text
    rank: Annotated[int, Field(ge=1)]  # lower where a server gave fewer tokens


class OpenPrompt(NamedTuple):
    """The open prompt as it is asked."""

    prompt: Prompt
    prior: list[float]
    rank: int  # a token counts for what it has over the one of this rank


def choose(
    source: Source, spellings: Spellings, build: Callable[[str, str], Prompt]
) -> OpenWording | None:
    """Finds the noun after which the labels are likeliest, if two or more have own tokens."""
    if sum(map(bool, spellings.own_tokens)) < 2:
        return None
    template = "What is the {} of this text? Answer with one word.\n\nText: {{text}}"
    worded = [(template.format(noun), f"The {noun} is") for noun in NOUNS]
    prompts = [build(*each).encode(_NO_TEXT).ids for each in worded]
    own = OwnTokens(spellings.own_tokens, torch.device("cpu"))
    log_probs = own.scores(source.first_tokens(prompts, spellings))
    probs = own.for_every_label(log_probs.double().exp().sum(-1), 0.0).nan_to_num()
    best = int((probs + _NOUN_FLOOR).log().mean(1).argmax())
    return OpenWording(
        *worded[best], (probs[best] + _PRIOR_FLOOR).tolist(), min(_RANK, source.max_k)
    )

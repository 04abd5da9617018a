"""The scores that lead each row from its state toward the end of a whole answer."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from semkernel._utils.tensors import PerDevice, columns_of
from semkernel.generation.automaton import START, Automaton, Transitions, Work
from semkernel.generation.phrase import Phrase

FLOOR = -1e4  # finite, so that a token stays available after another processor has masked it


class Choices(NamedTuple):
    """The tokens that each row may write next."""

    tokens: Tensor  # [B, N]
    log_probs: Tensor  # [B, N]


def floored(log_weights: Tensor) -> Tensor:
    return log_weights.nan_to_num(FLOOR, 0.0, FLOOR)


def offers(table: Transitions, work: Work, states: Tensor, scores: Tensor) -> Choices:
    """The tokens that each row's state offers, padded with -inf to the widest."""
    places = table.first_offer[states]
    if work.width == 1 and not (work.votes or work.pausing or work.reasoning):
        return Choices(table.offered[places], scores.new_zeros(places.shape))
    places = places + table.columns[: work.width]
    tokens, is_padding = table.offered[places], table.offered_by[places] != states
    weights = scores.gather(1, tokens).float().masked_fill_(is_padding, -math.inf)
    if work.takes_rest:
        whole = scores.float().logsumexp(-1, keepdim=True)
        rest = (1 - (weights[:, 1:] - whole).exp().sum(-1, keepdim=True)).clamp(min=0).log()
        weights[:, :1] = (whole + rest).where(table.takes_rest[states], weights[:, :1])
    log_probs = floored(weights).masked_fill_(is_padding, -math.inf).log_softmax(-1)
    return Choices(tokens, log_probs.masked_fill_(is_padding, -math.inf))


def only_where(is_meant: Tensor, choices: Choices) -> Choices:
    tokens, log_probs = (each.to(is_meant.device) for each in choices)
    return Choices(tokens, log_probs.where(is_meant, -math.inf))


def write(choices: Choices, steered: Tensor) -> None:
    """By maximum, so that padding, and a choice that is meant for other rows, changes nothing."""
    tokens, log_probs = choices.tokens.to(steered.device), choices.log_probs.to(steered)
    steered.scatter_reduce_(1, tokens, log_probs, "amax")


class _ReasoningTable(NamedTuple):
    instead_of_stopping: Tensor  # [S]
    is_line_break: Tensor  # [V]
    eos_token_ids: Tensor
    if_stopping: Tensor  # [S]: the state's twin for a row that would rather stop


class Reasoning:
    """For rows before their answer."""

    def __init__(self, phrase: Phrase, automaton: Automaton, eos_token_ids: Sequence[int]) -> None:
        self._automaton, self._may_stop = automaton, phrase.budget is None
        self.most_free_steps = math.inf if phrase.budget is None else phrase.budget
        vocab = phrase.transitions.shape[1]
        is_line_break = torch.zeros(vocab, dtype=torch.bool)
        is_line_break[phrase.line_breaks] = True
        onward = torch.tensor([0] * automaton.first_reasoning + phrase.instead_of_stopping)
        stops = torch.tensor([token for token in eos_token_ids if token < vocab])
        twins = torch.arange(len(onward))
        twins[automaton.first_reasoning :] += len(phrase.forced)
        self.table = PerDevice(_ReasoningTable(onward, is_line_break, stops, twins))

    def free_scores(
        self, states: Tensor, scores: Tensor, only_theirs: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The scores of rows that write freely, and the states from which all rows go on.

        With `only_theirs`, the other rows get -inf.
        """
        if only_theirs:
            free = scores.contiguous().where(states >= self._automaton.first_reasoning, -math.inf)
        else:
            free = scores if self._may_stop else scores.clone()
        if self._may_stop:
            return free, states
        # A model that would stop has finished its thoughts, and goes on to the phrase.
        onward, _, stops, if_stopping = self.table.on(scores.device)
        stop, tokens = columns_of(free, stops), onward[states]
        if stop.shape[1] != 1:
            stop = stop.logsumexp(-1, keepdim=True)
        anyway = free.gather(1, tokens)
        free.scatter_(1, tokens, anyway.logaddexp(stop)).index_fill_(1, stops, -math.inf)
        # If that is the token's main reason, the rest is written too, or `Em` may become `Emily`.
        return free, if_stopping[states].where(stop > anyway, states)

    def pause(self, states: Tensor, scores: Tensor) -> tuple[Tensor, Choices]:
        """Rows that most want a line break after the phrase get it. The rest start to answer."""
        automaton, top = self._automaton, scores.argmax(-1, keepdim=True)
        may_pause = (states >= automaton.first_pause) & (states < automaton.first_reasoning)
        pauses = may_pause & self.table.on(scores.device).is_line_break[top]
        certain = Choices(top, scores.new_zeros(top.shape))
        return states.masked_fill(may_pause & ~pauses, START), only_where(pauses, certain)

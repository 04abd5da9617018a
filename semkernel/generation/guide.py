"""One step of `generate`, for an answer with one label or several."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from semkernel._utils.private.transformers import DecodingStep, decoding_step
from semkernel.generation import steering
from semkernel.generation.automaton import ASTRAY, IDLE, Automaton, Plan, State, Table
from semkernel.generation.ballots import Ballot
from semkernel.generation.history import WINDOW, History
from semkernel.generation.phrase import Phrase
from semkernel.generation.prompts import as_ids
from semkernel.models.output_head import input_device


class Guide:
    """Steers all rows through the automaton, and keeps what each ballot hears of the raw logits.

    Without a phrase, the step's number says what work is due, so no value is read on the host.
    """

    def __init__(
        self,
        model: Any,
        start: State,
        done: State,
        ballots: Sequence[Ballot],
        eos_token_ids: Sequence[int],
        phrase: Phrase | None,
    ) -> None:
        self.ballots, self.eos_token_ids, self.phrase = ballots, eos_token_ids, phrase
        self.automaton = automaton = Automaton(start, done, eos_token_ids, phrase)
        self.max_new_tokens = automaton.longest + (phrase.most_steps if phrase else 0)
        window = max(WINDOW, automaton.longest + (len(phrase.transitions) if phrase else 0))
        self.history = History(model, ballots[0].scorer.spellings.tokenizer, window)
        self._reasoning = phrase and steering.Reasoning(phrase, automaton, eos_token_ids)
        automaton.table.on(input_device(model))  # now, so that no step uploads anything
        if self._reasoning:
            self._reasoning.table.on(input_device(model))

    def step(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self.ballots[0].scorer.check_width(scores)
        step, table = step_over(scores), self.automaton.table.on(scores.device)
        parents = self.history.add(input_ids, step)
        states = self._advance(table, input_ids, parents)
        raw = scores if step is None else step.logits
        if self._reasoning:
            return self._reason(self._reasoning, table, states, scores, raw)
        index = len(self.history.steps) - 1
        plan = self.automaton.plan_at(index, or_earlier=step is None)
        return self._answer(table, plan, states, scores, raw)

    def _advance(self, table: Table, input_ids: Tensor, parents: Tensor | None) -> Tensor:
        steps, initial = self.history.steps, self.automaton.initial
        latest, device = steps[-1], table.vote.device
        if len(steps) == 1:
            latest.states = torch.full((input_ids.shape[0], 1), initial, device=device)
            return latest.states
        assert steps[-2].states is not None
        before, tokens = steps[-2].states.to(device), input_ids.narrow(1, -1, 1).to(device)
        states = table.advance(before if parents is None else before[parents], tokens)
        if latest.restarts is not None:
            # We never lead every row astray: that is a new prompt, a token longer than the last.
            latest.restarts = latest.restarts.to(device) | (states == ASTRAY).all()
            states = states.masked_fill(latest.restarts, initial)
        latest.states = states
        return states

    def _reason(
        self,
        reasoning: steering.Reasoning,
        table: Table,
        states: Tensor,
        scores: Tensor,
        raw: Tensor | None,
    ) -> Tensor:
        self.history.settle(n_latest=1)
        latest, plan, pauses, free = self.history.steps[-1], table.plan(states), None, None
        assert latest.states is not None
        if plan.pausing:
            states, pauses = reasoning.pause(states, scores)
            plan = table.plan(states)
        if plan.reasoning and len(self.history.steps) <= reasoning.most_free_steps:
            others_too = bool(plan.answering or (plan.done and not self._finished_rows_get_pads()))
            free, latest.states = reasoning.free_scores(latest.states, scores, others_too)
            if not others_too:
                return free
            states = states.masked_fill(states >= self.automaton.first_reasoning, IDLE)
        steered = self._answer(table, plan, states, scores, raw, free)
        if pauses:
            steering.write(pauses, steered)
        return steered

    def _answer(
        self,
        table: Table,
        plan: Plan,
        states: Tensor,
        scores: Tensor,
        raw: Tensor | None,
        free: Tensor | None = None,
    ) -> Tensor:
        """Writes into `free` or a new tensor: `scores` is also what `output_logits` returns."""
        votes = {field: self.ballots[field].count(scores) for field in plan.votes}
        steered = torch.full_like(scores, -math.inf) if free is None else free
        if plan.width:
            steering.write(steering.offers(table, plan, states, scores), steered)
        is_mixed = plan.width or plan.pausing or len(plan.votes) > 1
        for field, vote in votes.items():
            ballot = self.ballots[field]
            is_meant = table.vote[states] == field if is_mixed else None
            heard = ballot.cast(scores, vote, steered, is_meant)
            if raw is not None:
                self.history.steps[-1].heard[field] = heard if raw is scores else ballot.hear(raw)
        return steered

    def _finished_rows_get_pads(self) -> bool:
        """Then their scores do not matter, and rows that still reason need no copy."""
        call = self.history.call
        if call is None or call.loop != "sample":
            return False
        return set(self.eos_token_ids) <= set(call.prompts.eos_token_ids)


def step_over(scores: Tensor) -> DecodingStep | None:
    """`generate`'s step, as far as it is about these scores: a wrapper may pass on some rows."""
    step = decoding_step()
    if step and step.logits is not None and step.logits.shape != scores.shape:
        return step._replace(loop=None, logits=None)
    return step


def resolve_eos_token_ids(
    given: int | Sequence[int] | None, model: Any, tokenizer: Any
) -> list[int]:
    configured = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    if ids := as_ids(given) or as_ids(configured) or as_ids(tokenizer.eos_token_id):
        return ids
    raise ValueError(
        "the model has no end-of-sequence token; pass eos_token_id here and to generate"
    )

"""One step of `generate`, for an answer with one label or several."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from semkernel.generation import steering
from semkernel.generation.automaton import ASTRAY, IDLE, Automaton, State, Transitions, Work
from semkernel.generation.calls import Calls, step_over
from semkernel.generation.history import WINDOW, History
from semkernel.generation.label_step import LabelStep
from semkernel.generation.phrase import Phrase
from semkernel.generation.prompts import as_ids
from semkernel.models.output_head import input_device


class Guide:
    """Steers all rows through the automaton, and keeps what the labels need of the raw logits.

    Without a phrase, the step's number says what work is due, so no value is read on the host.
    """

    def __init__(
        self,
        model: Any,
        start: State,
        done: State,
        label_steps: Sequence[LabelStep],
        eos_token_ids: Sequence[int],
        phrase: Phrase | None,
    ) -> None:
        self.label_steps, self.eos_token_ids, self.phrase = label_steps, eos_token_ids, phrase
        self.automaton = automaton = Automaton(start, done, eos_token_ids, phrase)
        self.max_new_tokens = automaton.longest + (phrase.most_steps if phrase else 0)
        window = max(WINDOW, automaton.longest + (len(phrase.transitions) if phrase else 0))
        self.calls = Calls(model, label_steps[0].scorer.spellings.tokenizer, window)
        self._reasoning = phrase and steering.Reasoning(phrase, automaton, eos_token_ids)
        automaton.table.on(input_device(model))  # now, so that no step uploads anything
        if self._reasoning:
            self._reasoning.table.on(input_device(model))

    def step(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self.label_steps[0].scorer.check_width(scores)
        step, table = step_over(scores), self.automaton.table.on(scores.device)
        history = self.calls.to_extend(input_ids, step)
        states = self._advance(history, table, input_ids)
        raw = scores if step is None else step.logits
        if self._reasoning:
            return self._reason(history, self._reasoning, table, states, scores, raw)
        index = len(history.steps) - 1
        work = self.automaton.work_at(index, or_earlier=step is None)
        return self._answer(history, table, work, states, scores, raw)

    def _advance(self, history: History, table: Transitions, input_ids: Tensor) -> Tensor:
        parents = history.add(input_ids)
        steps, initial = history.steps, self.automaton.initial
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
        history: History,
        reasoning: steering.Reasoning,
        table: Transitions,
        states: Tensor,
        scores: Tensor,
        raw: Tensor | None,
    ) -> Tensor:
        history.settle(n_latest=1)
        latest, work, pauses, free = history.steps[-1], table.work(states), None, None
        assert latest.states is not None
        if work.pausing:
            states, pauses = reasoning.pause(states, scores)
            work = table.work(states)
        if work.reasoning and len(history.steps) <= reasoning.most_free_steps:
            others_too = bool(work.answering or (work.done and not self._pads_finished(history)))
            free, latest.states = reasoning.free_scores(latest.states, scores, others_too)
            if not others_too:
                return free
            states = states.masked_fill(states >= self.automaton.first_reasoning, IDLE)
        steered = self._answer(history, table, work, states, scores, raw, free)
        if pauses:
            steering.write(pauses, steered)
        return steered

    def _answer(
        self,
        history: History,
        table: Transitions,
        work: Work,
        states: Tensor,
        scores: Tensor,
        raw: Tensor | None,
        free: Tensor | None = None,
    ) -> Tensor:
        """Writes into `free` or a new tensor: `scores` is also what `output_logits` returns."""
        steered = torch.full_like(scores, -math.inf) if free is None else free
        if work.width:
            steering.write(steering.offers(table, work, states, scores), steered)
        is_mixed = work.width or work.pausing or len(work.votes) > 1
        for field in work.votes:
            label_step = self.label_steps[field]
            is_meant = table.vote[states] == field if is_mixed else None
            found = label_step.steer(scores, steered, is_meant)
            if raw is not None:
                kept = found if raw is scores else label_step.read(raw)
                history.steps[-1].label_logits[field] = kept
        return steered

    def _pads_finished(self, history: History) -> bool:
        """Whether `generate` pads finished rows, so that those that still reason need no copy."""
        call = history.call
        if call is None or call.loop != "sample":
            return False
        return set(self.eos_token_ids) <= set(call.prompts.eos_token_ids)


def resolve_eos_token_ids(
    given: int | Sequence[int] | None, model: Any, tokenizer: Any
) -> list[int]:
    configured = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    if ids := as_ids(given) or as_ids(configured) or as_ids(tokenizer.eos_token_id):
        return ids
    raise ValueError(
        "the model has no end-of-sequence token; pass eos_token_id here and to generate"
    )

"""One step of `generate`, for an answer with one label or several."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from semkernel.generation.history import History, Step, packed
from semkernel.generation.json_string import InString, StringField
from semkernel.generation.label_step import LabelStep
from semkernel.generation.phrase import Phrase
from semkernel.generation.prompts import as_ids
from semkernel.generation.reasoning import Concluding, Pausing, Reasoning, Thinking
from semkernel.generation.recorder import Recorder
from semkernel.generation.second_pass import CannotRunAgainError, SecondPass, contexts_in
from semkernel.generation.states import End, State, Undecided, Writing
from semkernel.generation.watch import Call, RawStep
from semkernel.models import routes
from semkernel.models.forward import eagerly
from semkernel.models.lookahead import TreeLookAhead
from semkernel.scoring.paths import Request

_DEFAULT_NEW_TOKENS = 20  # transformers'


class Guide:
    """Moves each row to its next state, and gives the scores that this state allows.

    Where a label begins it computes the labels' probabilities, which then both steer and are kept.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        answer: State,
        label_steps: Sequence[LabelStep],
        eos_token_ids: Sequence[int],
        phrase: Phrase | None,
    ) -> None:
        self.answer, self.label_steps, self.tokenizer = answer, label_steps, tokenizer
        self.eos_token_ids, self.phrase = eos_token_ids, phrase
        self.recorder = Recorder(model, tokenizer)
        self._reasoning = phrase and Reasoning(phrase, eos_token_ids, answer)
        self.initial: State = Thinking(self._reasoning) if self._reasoning else answer

    @torch.no_grad()
    def step(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """Advances each row by its newest token, and gives the scores for its next one."""
        history, step = self.recorder.step(input_ids, scores)
        states = [history.rows[key].after(x) for key, x in zip(*step[1:], strict=True)]
        if history.call is None and states and all(state is End.ASTRAY for state in states):
            # We never lead every row astray: this is a new prompt, a token longer than the last.
            history = self.recorder.begin(input_ids, scores)
            step, states = history.first_step, []
        states = states or [self.initial] * len(input_ids)
        kinds, index = set(map(type, states)), input_ids.shape[1] - history.start

        if self.phrase and index == self.phrase.budget:
            states = [Concluding(*x[:2]) if isinstance(x, Thinking) else x for x in states]
        pauses = self._pause(states, scores) if Pausing in kinds else {}
        if kinds & {Pausing, Undecided}:
            with eagerly(self.recorder.model):
                self._decide(history, step, states, scores)
        if StringField in kinds:
            left = _steps_left(history.call, input_ids.shape[1], index)
            states = [x.opened(left) if isinstance(x, StringField) else x for x in states]
        if kinds & {StringField, InString}:
            pairs = zip(step.keys, states, strict=True)
            history.hurried |= {key for key, x in pairs if isinstance(x, InString) and x.is_hurried}
        steered = self._steer(history.call, states, pauses, scores)

        if history.call and history.call.keeps_rows:
            history.rows.clear()
        history.rows.update(zip(step.keys, states, strict=True))
        return steered

    def _pause(self, states: list[State], scores: Tensor) -> dict[int, int]:
        """Gives a line break to the pausing rows that most want one. The rest begin to answer."""
        rows = [row for row, state in enumerate(states) if isinstance(state, Pausing)]
        wanted = dict(zip(rows, scores[rows].argmax(-1).tolist(), strict=True))
        for row in rows:
            if not (self._reasoning and wanted[row] in self._reasoning.line_breaks):
                states[row] = self.answer
                del wanted[row]
        return wanted

    def _decide(self, history: History, step: Step, states: list[State], scores: Tensor) -> None:
        """Replaces the states at which a label begins. Equal rows are scored once."""
        due: dict[int, dict[int, int]] = defaultdict(dict)  # by field and key, the first such row
        for row, (key, state) in enumerate(zip(step.keys, states, strict=True)):
            if isinstance(state, Undecided):
                due[state.field].setdefault(key, row)
        if not due:
            return
        input_ids, prompts = history.sequences, history.prompts
        raw = self.recorder.watch.raw_step(input_ids)
        if raw and (mask := raw.forward_pass.plain_mask) is not None and raw.forward_pass.is_causal:
            raw = raw if mask[:, -1].all() else None  # a loop may pad on the right, and pick logits
        decided: dict[int, State] = {}
        for field, firsts in due.items():
            label_step, rows = self.label_steps[field], list(firsts.values())
            lengths = [input_ids.shape[1]] * len(rows)
            contexts = contexts_in(input_ids, rows, lengths, prompts, history.start)
            again = SecondPass(self.recorder.model, prompts, contexts, label_step)
            logits = raw.logits if raw else scores
            logits = logits if len(rows) == len(logits) else logits[rows]
            if (scored := self._score(history.call, raw, again, label_step, rows, logits)) is None:
                scored = label_step.score(logits, None)
            else:
                history.scores.update(zip(firsts, packed(scored), strict=True))
            state = states[rows[0]]
            assert isinstance(state, Undecided)
            ways = label_step.decide(state, scored, logits, again.last_tokens)
            decided.update(zip(firsts, ways, strict=True))
        states[:] = map(decided.get, step.keys, states)

    def _score(
        self,
        call: Call | None,
        raw: RawStep | None,
        again: SecondPass,
        label_step: LabelStep,
        rows: list[int],
        logits: Tensor,
    ) -> Tensor | None:
        """Scores the labels exactly, from the pass's cache or else by running the model again.

        It gives None where an estimate must do: for a draft, and in a loop that hides its inputs.
        """
        if call and not raw:
            return None if call.has_drafts else again.score()
        if raw and not again.is_needed:
            longest = label_step.scorer.spellings.longest
            if ahead := routes.look_ahead(self.recorder.model, *raw[1:], longest):
                return label_step.score(
                    logits,
                    lambda asked: ahead.extend([Request(rows[i], path) for i, path in asked]),
                    may_guess=isinstance(ahead, TreeLookAhead),
                )
        try:
            return again.score(logits, is_checked=call is None)
        except CannotRunAgainError:
            if call:
                raise
            return None

    def _steer(
        self, call: Call | None, states: list[State], pauses: dict[int, int], scores: Tensor
    ) -> Tensor:
        """Gives scores in which each row can choose only what its state allows.

        It never writes into `scores`, which is also what `output_logits` returns.
        """
        is_drawn, eos = bool(call and call.config.do_sample), self.eos_token_ids[0]
        is_thinking, in_strings, offers = False, {}, {}
        for row, state in enumerate(states):
            if isinstance(state, Thinking):
                is_thinking = True
            elif isinstance(state, InString):
                in_strings[row] = state
            elif isinstance(state, Writing):
                offers[row] = state.offers(is_drawn)
            else:
                offers[row] = {state.token if isinstance(state, Concluding) else eos: 0.0}
        offers |= {row: {token: 0.0} for row, token in pauses.items()}

        if not (is_thinking or in_strings):
            steered = torch.full_like(scores, -math.inf)
        else:
            if call and call.keeps_rows and {*self.eos_token_ids} <= {*call.prompts.eos_token_ids}:
                # `generate` pads the rows that have ended, whatever their scores.
                offers = {row: each for row, each in offers.items() if states[row] is not End.DONE}
            must_answer = bool(is_thinking and self.phrase and self.phrase.budget is not None)
            if not (offers or in_strings or must_answer):
                return scores
            steered = scores.clone()
            if self._reasoning and must_answer:
                self._reasoning.redirect_stops(states, steered)
            for row, state in in_strings.items():
                state.field.grammar.restrict(state, steered[row])
            if offers:
                steered[list(offers)] = -math.inf
        if offers:
            places = [(row, token) for row, each in offers.items() for token in each]
            values = [value for each in offers.values() for value in each.values()]
            steered[tuple(torch.tensor(places).T)] = steered.new_tensor(values)
        return steered


def _steps_left(call: Call | None, length: int, n_generated: int) -> int | None:
    if call is None:
        return None
    if call.config.max_new_tokens is None and call.config.max_length is not None:
        return int(call.config.max_length) - length
    return int(call.config.max_new_tokens or _DEFAULT_NEW_TOKENS) - n_generated


def resolve_eos_token_ids(
    given: int | Sequence[int] | None, model: Any, tokenizer: Any
) -> list[int]:
    """Gives the ids that end a sequence: those given, or the model's, or the tokenizer's."""
    configured = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    if ids := as_ids(given) or as_ids(configured) or as_ids(tokenizer.eos_token_id):
        return ids
    raise ValueError(
        "the model has no end-of-sequence token; pass eos_token_id here and to generate"
    )

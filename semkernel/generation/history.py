"""The steps of a call, and which row of a step continues which of the step before.

In greedy search, sampling and assisted decoding, rows keep their places. Beams are reordered, so
there a row is known by a hash of what it has generated. In any other loop it is known by a hash of
its last tokens, and a step at which some row continues none begins a new call.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from semkernel._utils.private.transformers import DecodingStep, Loop
from semkernel.generation.label_step import LabelLogits
from semkernel.generation.padding import PaddingRules, PendingCheck
from semkernel.generation.prompts import Prompts
from semkernel.scoring.scorer import Reading

WINDOW = 64  # tokens that tell rows apart in a loop that is not ours to see into
_BLOCK = 64  # steps that are compacted at once
_NO_IDS = torch.empty(0, 0, dtype=torch.int64, device="cpu")
_ODD = 0x2545F4914F6CDD1D


class Call(NamedTuple):
    """A call of `generate`. A hand-written loop has none."""

    config: Any
    loop: Loop | None
    prompts: Prompts
    padding: PendingCheck


@dataclass(slots=True)
class StepRecord:
    """What is kept of one decoding step."""

    keys: Tensor | None = None  # [B], where rows can change places
    restarts: Tensor | None = None  # a flag on the device, which only a hand-written loop needs
    states: Tensor | None = None  # [B, 1]
    label_logits: dict[int, LabelLogits] = field(default_factory=dict)  # by field
    reading: Reading | None = None  # the monitor's
    first_row: int | None = None  # in `reading`, once it is shared with other steps


class History:
    """The steps of one call of `generate`, or of a loop of the user's.

    Recording a step reads no tensor's value.

    Attributes:
        start: the length of `input_ids` at `steps[0]`.
        input_ids: those of the latest step.
    """

    def __init__(self, padding: PaddingRules, window: int, step: DecodingStep | None) -> None:
        self.model, self.padding, self._window = padding.model, padding, window
        self._weights = torch.empty(0, dtype=torch.int64)
        self.call = step and self._call_of(step)
        self.steps: list[StepRecord] = []
        self.start, self.input_ids = 0, _NO_IDS

    @property
    def keeps_places(self) -> bool:
        return self.call is not None and self.call.loop in ("sample", "assisted")

    def add(self, input_ids: Tensor) -> Tensor | None:
        """Appends a step. Returns each row's place in the one before, if it may have moved."""
        if self.call:
            self.call.padding.run(may_wait=False)
        n_rows, length = input_ids.shape
        index = length - self.start
        # Only an assistant's drafts can be on another device.
        is_alike = self.keeps_places or input_ids.device == self.input_ids.device
        if not (is_alike and n_rows == self.input_ids.shape[0] and 0 < index <= len(self.steps)):
            self.start, index = length, 0
        self.input_ids = input_ids
        self.steps[index:] = [latest := StepRecord()]  # assisted decoding goes back over its draft
        if index % _BLOCK == _BLOCK - 1:
            self._compact()
        if self.keeps_places:
            return None

        without_newest, latest.keys = self._keys(input_ids, length)
        if index == 0:
            return None
        is_found, parents = _find(without_newest, self.steps[-2].keys)
        latest.restarts = None if self.call else ~is_found.all()
        return parents

    def settle(self, n_latest: int | None = None) -> None:
        """Drops the steps that turn out to be of an earlier call. It may synchronise."""
        for index in reversed(range(len(self.steps))[-(n_latest or 0) :]):
            if self.steps[index].restarts:
                self.start, self.steps = self.start + index, self.steps[index:]
                self.steps[0].restarts = None
                return

    def rows_of(self, sequences: Tensor) -> Tensor:
        """`[sequences, steps]`: which row each was at each step; -1 where it was none."""
        n_steps = max(0, min(len(self.steps), sequences.shape[1] + 1 - self.start))
        rows = torch.full((len(sequences), len(self.steps)), -1)
        if self.keeps_places:
            if len(sequences) == len(self.input_ids) and n_steps:
                length = self.start + n_steps - 1
                differs = sequences[:, :length] != self.input_ids[:, :length].cpu()
                agree = torch.nn.functional.pad(differs, (1, 0)).cumsum(1)[:, self.start :] == 0
                rows[:, :n_steps] = torch.arange(len(rows))[:, None].where(agree, -1)
        elif self._has_prompts_of(sequences):
            sequences = sequences.to(self.input_ids.device)
            for index, step in enumerate(self.steps[:n_steps]):
                is_found, places = _find(self._keys(sequences, self.start + index)[1], step.keys)
                rows[:, index] = places.where(is_found, -1)
        return rows

    def prompts_of_results(self) -> Tensor:
        """Under beams, the tokens with which each returned sequence begins."""
        assert self.call is not None
        prompts = self.input_ids[:: self.call.config.num_beams, : self.start].cpu()
        return prompts.repeat_interleave(self.call.config.num_return_sequences, 0)

    def _compact(self) -> None:
        """Thousands of small tensors, between logits that come and go, fragment the heap."""
        older = self.steps[-_BLOCK - 2 : -2]
        if self.call and self.call.loop in ("sample", "beams"):  # which never go back
            for step in older:
                step.states = None
        if loose := [step for step in older if step.reading and step.first_row is None]:
            block = Reading(
                *map(torch.cat, zip(*(step.reading or () for step in loose), strict=True))
            )
            for place, step in enumerate(loose):
                step.reading, step.first_row = block, place * len(self.input_ids)

    def _has_prompts_of(self, sequences: Tensor) -> bool:
        if self.call and self.call.loop == "beams":
            return sequences[:, : self.start].equal(self.prompts_of_results())
        # The keys show only the ends of the prompts.
        known = set(map(tuple, self.input_ids[:, : self.start].tolist()))
        return known.issuperset(map(tuple, sequences[:, : self.start].tolist()))

    def _call_of(self, step: DecodingStep) -> Call:
        first = getattr(self.model, "main_input_name", "input_ids")
        inputs = step.keywords if step.inputs is None else step.keywords | {first: step.inputs}
        prompts = Prompts(inputs, self.model, step.config)
        prompts.keep_the_text()
        return Call(step.config, step.loop, prompts, PendingCheck(self.padding, prompts))

    def _keys(self, ids: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """For the rows up to `length`: without their newest token, and with it."""
        if self._weights.shape[0] < length or self._weights.device != ids.device:
            mixed = torch.arange(1, 2 * length + 1, device=ids.device) * _ODD
            self._weights = (mixed ^ (mixed >> 29)) * _ODD | 1
        if self.call and self.call.loop == "beams":
            terms = ids[:, self.start : length] * self._weights[self.start : length]
            # An encoder's input does not show in the tokens, so the prompt's number stands for it.
            n_prompts = len(self.input_ids) // self.call.config.num_beams
            prompt = torch.arange(len(ids), device=ids.device) // (len(ids) // n_prompts)
            return terms[:, :-1].sum(1) + prompt, terms.sum(1) + prompt
        low = max(0, length - self._window - 1)
        terms = ids[:, low:length] * self._weights[low:length]
        return terms[:, :-1].sum(1), terms[:, -self._window :].sum(1)


def _find(keys: Tensor, among: Tensor | None) -> tuple[Tensor, Tensor]:
    """Whether each key is there, and its place. Of equal rows, each takes its own."""
    assert among is not None
    matches = (keys[:, None] == among).to(torch.int8)
    matches.diagonal().mul_(2)
    best, places = matches.max(1)
    return best > 0, places

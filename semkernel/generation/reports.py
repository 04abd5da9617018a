"""From what a user passes to `label_probs` and its kin, to each sequence's scores."""

import math
import warnings
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, pairwise, takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from semkernel.errors import SemkernelWarning
from semkernel.generation import pipelines
from semkernel.generation.guide import Guide
from semkernel.generation.history import Generation, History, unpacked
from semkernel.generation.padding import PaddingRules, padded_rows
from semkernel.generation.prompts import Inputs, Prompts
from semkernel.generation.reasoning import Concluding, Pausing, Thinking
from semkernel.generation.recorder import checked_sequences
from semkernel.generation.second_pass import Context, SecondPass, contexts_in
from semkernel.generation.states import End, State, Undecided


class Report(NamedTuple):
    """The results of S sequences."""

    scores: list[Tensor]  # by field, `[S, labels + 1]` as `LabelStep` gives them, or NaN
    generated: list[list[int]]
    is_cut: list[bool]  # whether a sequence ended before one of its labels
    n_hurried: int = 0  # sequences with a string that ran out of steps


@torch.no_grad()
def of_generation(guide: Guide, output: Any, inputs: Inputs | None) -> Report:
    """Gives what the call kept, or else runs the model again."""
    recorder = guide.recorder
    if output is None or isinstance(output, list):
        histories = (
            [recorder.only_call()]
            if output is None
            else pipelines.batches_of(output, recorder.latest(), guide.tokenizer)
        )
        reports = [_kept(guide, each, each.generation()) for each in histories]
        if None in reports:
            raise ValueError(
                "this decoding loop does not show all that the model was given, so pass its "
                "sequences and its inputs"
            )
        return _joined([report for report in reports if report])

    sequences = checked_sequences(output)
    prompts = None if inputs is None else Prompts(inputs, recorder.model)
    start = prompts.length_in(sequences.cpu()) if prompts else 0  # it refuses another call's
    if (found := recorder.find(sequences, prompts)) and (report := _kept(guide, *found)):
        return report
    if prompts is None:
        raise ValueError(
            "this is not what generate returned with this processor, or is a copy that does not "
            "show what the model was given; pass generate's inputs after it"
        )
    recorder.padding.check(prompts)
    return _run_again(guide, sequences.cpu(), start, prompts)


@torch.no_grad()
def of_forward_pass(guide: Guide, logits: Tensor, inputs: Inputs | None) -> Report:
    """Scores the token after each prompt, from logits `[B, V]` or `[B, T, V]`."""
    if logits.dim() not in (2, 3):
        raise ValueError(f"logits must have shape [B, V] or [B, T, V], got {tuple(logits.shape)}")
    label_step, padding = guide.label_steps[0], guide.recorder.padding
    last: Tensor | None = logits if logits.dim() == 2 else logits[:, -1]
    prompts, decoded = None, [list[int]()] * len(logits)
    if inputs is not None:
        prompts = Prompts(inputs, padding.model, of_forward=True)
        if prompts.values is None or len(prompts.values) != len(logits):
            raise ValueError(f"inputs must hold the {len(logits)} prompts that gave these logits")
        padding.check_what_no_pass_mends(prompts)
        last = _after_each_prompt(padding, logits, prompts)
        if not prompts.is_causal:
            if "decoder_input_ids" not in prompts.tensors:
                raise ValueError("inputs must hold the decoder_input_ids that gave these logits")
            decoded = prompts.tensors["decoder_input_ids"].tolist()
    elif logits.dim() == 3 and len(logits) > 1:
        raise ValueError("only the inputs show where each prompt ends; pass them after the logits")
    contexts = [Context(*each) for each in enumerate(decoded)]
    scores = SecondPass(padding.model, prompts, contexts, label_step).score(last, is_checked=True)
    return Report([scores], [[]] * len(logits), [False] * len(logits))


def answer_in(guide: Guide, generated: list[int]) -> list[int]:
    """The tokens of a sequence's answer, without the reasoning before it and the end."""
    steps = zip(pairwise(_states(guide, generated)), generated, strict=False)
    return [token for (state, _), token in steps if not isinstance(state, Thinking | Concluding)]


def warn_of_missing(
    guide: Guide, is_missing: Sequence[bool], what: str, steps: int, stacklevel: int = 4
) -> None:
    """Warns of the sequences that ended too early, and says how to give them room."""
    if any(is_missing):
        advice = f"give generate max_new_tokens={steps}, and no earlier stop"
        if guide.phrase and guide.phrase.budget is None:
            advice = (
                "with `budget`, the text in `after` is written for a model that does not reach it"
            )
        message = f"{sum(is_missing)} of {len(is_missing)} sequences ended before {what}; {advice}"
        warnings.warn(message, SemkernelWarning, stacklevel=stacklevel)


def _kept(guide: Guide, history: History, generation: Generation) -> Report | None:
    """Collects the scores that a call recorded. None if one was only estimated, or is absent."""
    generated, keys = generation.tokens.tolist(), generation.keys.tolist()
    has_ended = history.is_past_end(generation, guide.eos_token_ids)
    by_field: list[list[bytes | None]] = [[None] * len(keys) for _ in guide.label_steps]
    for row, tokens in enumerate(generated):
        for field, step in _label_starts(guide, tokens).items():
            if step < len(keys[row]) and not has_ended[row, step]:
                if keys[row][step] not in history.scores:
                    return None
                by_field[field][row] = history.scores[keys[row][step]]
    widths = (label_step.width for label_step in guide.label_steps)
    is_cut = [any(each[row] is None for each in by_field) for row in range(len(keys))]
    return Report(
        list(map(unpacked, by_field, widths)),
        generated,
        is_cut,
        sum(not history.hurried.isdisjoint(row) for row in keys),
    )


def _run_again(guide: Guide, sequences: Tensor, start: int, prompts: Prompts) -> Report:
    """Scores each label's step anew, by running the model up to it."""
    generated = sequences[:, start:].tolist()
    starts, scores = [_label_starts(guide, tokens[:-1]) for tokens in generated], []
    for field, label_step in enumerate(guide.label_steps):
        scores.append(
            torch.full((len(sequences), label_step.width), math.nan, device="cpu").float()
        )
        if rows := [row for row, steps in enumerate(starts) if field in steps]:
            lengths = [start + starts[row][field] for row in rows]
            contexts = contexts_in(sequences, rows, lengths, prompts, start)
            scores[-1][rows] = SecondPass(
                guide.recorder.model, prompts, contexts, label_step
            ).score()
    return Report(scores, generated, [len(each) < len(scores) for each in starts])


def _joined(reports: Sequence[Report]) -> Report:
    scores, generated, is_cut, n_hurried = zip(*reports, strict=True)
    by_field = [torch.cat(each) for each in zip(*scores, strict=True)]
    return Report(by_field, list(chain(*generated)), list(chain(*is_cut)), sum(n_hurried))


def _states(guide: Guide, generated: list[int]) -> Iterator[State]:
    """A sequence's state before each token and after the last, until its answer ends."""
    states = accumulate(generated, lambda state, token: state.after(token), initial=guide.initial)
    return takewhile(lambda state: not isinstance(state, End), states)


def _label_starts(guide: Guide, generated: list[int]) -> dict[int, int]:
    """By field, how many tokens came before its label. After pauses, that is the last of them."""
    states = (guide.answer if isinstance(x, Pausing) else x for x in _states(guide, generated))
    return {x.field: step for step, x in enumerate(states) if isinstance(x, Undecided)}


def _after_each_prompt(padding: PaddingRules, logits: Tensor, prompts: Prompts) -> Tensor | None:
    """Picks the logits after each prompt. None if padding changed them, or they are absent."""
    mask, with_positions = prompts.mask(), "position_ids" in prompts.tensors
    for place, rows in padded_rows(mask).items():
        if rows.any() and not padding.is_hidden(place, with_positions):
            return None
    if not prompts.is_causal or mask[:, -1].all():
        return logits if logits.dim() == 2 else logits[:, -1]
    if logits.shape[:-1] != mask.shape:
        return None
    return logits[np.arange(len(mask)), mask.cumsum(1).argmax(1)]

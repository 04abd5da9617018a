"""The labels' probabilities after a call: from what was kept, or else from a second pass."""

import math
import warnings
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from semkernel.errors import SemkernelWarning
from semkernel.generation import outputs
from semkernel.generation.guide import Guide
from semkernel.generation.history import History
from semkernel.generation.label_step import LabelLogits, LabelStep
from semkernel.generation.outputs import Generation
from semkernel.generation.padding import PaddingRules, mixes_regimes, padded_rows
from semkernel.generation.prompts import Inputs, Prompts
from semkernel.generation.replay import Replay
from semkernel.models.architecture import position_offset
from semkernel.models.forward import evaluating
from semkernel.scoring.paths import FirstTokens, path_scores
from semkernel.scoring.scorer import LabelScores, Reading

_NOISE = 0.25  # in log-probability; autocast and a quantised cache move logits a little


@torch.no_grad()
def of_generation(
    guide: Guide, output: Any, inputs: Inputs | None, prune: float
) -> list[LabelScores]:
    """Scores each field of a call. A sequence that did not reach it has NaN."""
    history, automaton, phrase = guide.calls.to_report(output), guide.automaton, guide.phrase
    if output is None:
        first_step_only = not phrase and automaton.work_at(0, False).votes == (0,)
        # A draft that reaches a label is kept, or replaced, unless the model may stop before it.
        always_answers = not phrase or phrase.budget is not None
        generation = outputs.latest(history, first_step_only, always_answers)
    else:
        generation = outputs.of_output(history, output, inputs, guide.eos_token_ids)
    starts = automaton.label_starts(generation.generated)
    starts[starts >= generation.n_steps] = -1
    if n_missing := int((starts < 0).any(1).sum()):
        _warn_of_missing(guide, f"{n_missing} of {len(starts)} sequences")

    scored = []
    for field, (label_step, steps) in enumerate(zip(guide.label_steps, starts.T, strict=True)):
        longest = label_step.scorer.spellings.longest
        replay = Replay(history.model, generation, steps.clamp(min=0).tolist(), longest)
        with evaluating(history.model):
            kept = _kept(history, generation, label_step, field, steps)
            kept = kept or label_step.read(replay.first)
            scored.append(_score(label_step, _without(kept, steps < 0), replay, prune))
    return scored


@torch.no_grad()
def of_forward_pass(
    guide: Guide, logits: Tensor, inputs: Inputs | None, prune: float
) -> LabelScores:
    """Scores the token after each prompt, from logits `[B, V]` or `[B, T, V]`."""
    if logits.dim() not in (2, 3):
        raise ValueError(f"logits must have shape [B, V] or [B, T, V], got {tuple(logits.shape)}")
    label_step, padding = guide.label_steps[0], guide.calls.padding
    label_step.scorer.check_width(logits)
    model = padding.model
    last: Tensor | None = logits if logits.dim() == 2 else logits[:, -1]
    prompts, decoded = None, torch.zeros(len(logits), 0, dtype=torch.int64)
    if inputs is not None:
        prompts = Prompts(inputs, model, of_forward=True)
        if prompts.values is None or len(prompts.values) != len(logits):
            raise ValueError(f"inputs must hold the {len(logits)} prompts that gave these logits")
        padding.check_what_no_pass_mends(prompts)
        last = _after_each_prompt(padding, logits, prompts)
        if not prompts.is_causal:
            if "decoder_input_ids" not in prompts.tensors:
                raise ValueError("inputs must hold the decoder_input_ids that gave these logits")
            decoded = prompts.tensors["decoder_input_ids"].cpu()
    elif logits.dim() == 3 and len(logits) > 1:
        raise ValueError("only the inputs show where each prompt ends; pass them after the logits")

    generation = Generation(decoded, decoded.shape[1], 1, prompts)
    replay = Replay(model, generation, [0] * len(logits), label_step.scorer.spellings.longest)
    with evaluating(model):
        kept = label_step.read(replay.first if last is None else last)
        return _score(label_step, kept, replay, prune)


def _after_each_prompt(padding: PaddingRules, logits: Tensor, prompts: Prompts) -> Tensor | None:
    """None if the batch has changed them, or if they are not among `logits`."""
    if mixes_regimes(padding.model, prompts, 0):
        return None
    mask, with_positions = prompts.mask(), "position_ids" in prompts.tensors
    for place, rows in padded_rows(mask).items():
        if rows.any() and not padding.is_hidden(place, with_positions):
            return None
    if not prompts.is_causal or mask[:, -1].all():
        return logits if logits.dim() == 2 else logits[:, -1]
    if logits.shape[:-1] != mask.shape:
        return None
    return logits[np.arange(len(mask)), mask.cumsum(1).argmax(1)]


def _kept(
    history: History, generation: Generation, label_step: LabelStep, field: int, steps: Tensor
) -> LabelLogits | None:
    """What each sequence's row held at its step. One without a step gets that of another."""
    if steps.max() < 0:
        return label_step.read(torch.zeros(len(steps), label_step.scorer.spellings.vocab))
    if generation.rows is None or _is_unlike_a_plain_pass(history.model, generation.prompts, steps):
        return None
    sequences = torch.arange(len(steps)).where(steps >= 0, steps.argmax())
    places = [(int(steps[i]), int(generation.rows[i, steps[i]])) for i in sequences]
    if min(row for _, row in places) < 0:
        return None
    if generation.logits is not None:
        logits = torch.stack([generation.logits[step][row] for step, row in places])
        label_step.scorer.check_width(logits)
        return label_step.read(logits)
    if not all(field in history.steps[step].label_logits for step, _ in places):
        return None
    rows = [_map(itemgetter(row), history.steps[i].label_logits[field]) for i, row in places]
    return _map(lambda *each: torch.stack(each), *rows)


def _is_unlike_a_plain_pass(model: Any, prompts: Prompts | None, steps: Tensor) -> bool:
    if prompts is None or not prompts.is_causal:
        return False
    if position_offset(model):  # `generate` counts positions from 0 even so
        return True
    return any(mixes_regimes(model, prompts, step) for step in steps[steps >= 0].unique().tolist())


def _without(kept: LabelLogits, is_missing: Tensor) -> LabelLogits:
    is_missing = is_missing.to(kept.path_starts.device)
    return _map(lambda x: x.index_put((is_missing,), x.new_tensor(math.nan)), kept)


def _map(function: Callable[..., Tensor], *kept: LabelLogits) -> LabelLogits:
    *reading, path_starts = map(function, *((*each.reading, each.path_starts) for each in kept))
    return LabelLogits(Reading(*reading), path_starts)


def _score(label_step: LabelStep, kept: LabelLogits, replay: Replay, prune: float) -> LabelScores:
    reading, scorer = kept.reading, label_step.scorer
    firsts = FirstTokens(scorer.spellings, reading.own, kept.path_starts)
    [paths] = path_scores([firsts], replay.extend, prune)
    if replay.was_extended:
        _warn_if_changed(label_step, kept, replay.first)
    return scorer.score_reading(reading, paths.float())


def _warn_if_changed(label_step: LabelStep, kept: LabelLogits, logits: Tensor) -> None:
    """Paths join the call's first tokens to a second pass, so both must be of one model."""
    then, now = (
        torch.cat([each.reading.own, each.path_starts], 1) - each.reading.logsumexp[:, None]
        for each in (kept, label_step.read(logits))
    )
    rounding = 8 * torch.finfo(logits.dtype).eps * float(logits.nan_to_num(0, 0, 0).abs().max())
    if (change := float((then - now).abs().nan_to_num(0).max())) > max(_NOISE, rounding):
        warnings.warn(
            "run again for spellings of several tokens, the model gives log-probabilities up to "
            f"{change:.1f} from the call's, so the result mixes the two; keep its weights, "
            "adapters and mode as they were, and pass the call's own inputs",
            SemkernelWarning,
            stacklevel=7,
        )


def _warn_of_missing(guide: Guide, which: str) -> None:
    advice = f"give generate max_new_tokens={guide.max_new_tokens}, and no earlier stop"
    if guide.phrase and guide.phrase.budget is None:
        advice = "with `budget`, the text in `after` is written for a model that does not reach it"
    message = f"{which} ended before their label, and get NaN; {advice}"
    warnings.warn(message, SemkernelWarning, stacklevel=6)

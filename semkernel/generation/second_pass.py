"""Running the model again up to where a label begins, for when no cache can be used."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from semkernel.errors import InputError
from semkernel.generation.label_step import LabelStep
from semkernel.generation.padding import mixes_regimes
from semkernel.generation.prompts import Prompts
from semkernel.models import routes
from semkernel.models.architecture import has_adapters_by_row, position_offset
from semkernel.models.forward import eagerly, evaluating
from semkernel.models.output_head import input_device
from semkernel.models.runs import Run
from semkernel.scoring.paths import Request

_NOISE = 0.25  # in log-probability; autocast and a quantised cache move logits a little


class CannotRunAgainError(InputError):
    """The inputs are unknown, or are more than text."""


class Context(NamedTuple):
    """What comes before one row's label."""

    prompt: int  # its place among the prompts
    tokens: list[int]  # those generated since, or all of a decoder's


class SecondPass:
    """Scores labels after some contexts. They run without padding, and only if that is needed."""

    def __init__(
        self, model: Any, prompts: Prompts | None, contexts: Sequence[Context], step: LabelStep
    ) -> None:
        self._model, self._prompts, self._contexts, self._step = model, prompts, contexts, step

    def score(self, logits: Tensor | None = None, is_checked: bool = False) -> Tensor:
        """Scores the labels as `LabelStep.score` does, from the contexts' `logits` if known.

        With `is_checked`, they are refused if the model, when it is run, gives others.
        """
        if logits is None or self.is_needed:
            with eagerly(self._model), evaluating(self._model):
                return self._step.score(self._run.first().logits, self._run.extend)

        def extend(requests: Sequence[Request]) -> Tensor:
            nonlocal is_checked
            with eagerly(self._model), evaluating(self._model):
                if is_checked:
                    self._check(logits)
                    is_checked = False  # once is enough, and it may run every prompt again
                return self._run.extend(requests)

        return self._step.score(logits, extend)

    @functools.cached_property
    def is_needed(self) -> bool:
        """Whether a batch's own logits are unlike what each context is meant to get."""
        model, prompts = self._model, self._prompts
        if prompts is None:
            return False
        if any(map(self._step.is_stray_space, self.last_tokens)):
            return True
        lengths = {len(context.tokens) for context in self._contexts}
        return prompts.is_causal and (
            bool(position_offset(model) and not prompts.of_forward)  # `generate` counts from 0
            or any(mixes_regimes(model, prompts, length) for length in lengths)
        )

    @functools.cached_property
    def last_tokens(self) -> list[int]:
        """The last token of each context; -1 where that is unknown, as after embeddings."""
        ends = self._prompts.last_tokens() if self._prompts else None
        return [
            tokens[-1] if tokens else ends[prompt] if ends else -1
            for prompt, tokens in self._contexts
        ]

    def _check(self, logits: Tensor) -> None:
        again = self._run.first().logits
        then, now = map(self._step.first_log_probs, (logits, again))
        rounding = 8 * torch.finfo(again.dtype).eps * float(again.nan_to_num(0, 0, 0).abs().max())
        if (change := float((then - now).abs().nan_to_num(0).max())) > max(_NOISE, rounding):
            raise CannotRunAgainError(
                "run again for spellings of several tokens, the model gives log-probabilities up "
                f"to {change:.1f} from these; keep its weights, adapters and mode as they were, "
                "and pass the inputs that gave them"
            )

    @functools.cached_property
    def _run(self) -> Run:
        model, prompts = self._model, self._prompts
        if prompts is None or prompts.values is None:
            raise CannotRunAgainError(
                "spellings of several tokens need the model's inputs: label_probs(out, inputs)"
            )
        has_space = list(map(self._step.is_stray_space, self.last_tokens))
        if unknown := prompts.beyond_text() + ["adapters by row"] * has_adapters_by_row(model):
            cause = "which spellings of several tokens need here; give generate its default cache, "
            cause += "or give each label a word of one token and set prune=0.1"
            cause = "as a prompt that ends in a space needs; drop that" if any(has_space) else cause
            raise CannotRunAgainError(
                f"the model cannot be run again with the inputs {unknown}, {cause}"
            )
        mask, device = prompts.mask(), input_device(model)
        leads = [prompts.values[row][mask[row]].to(device) for row, _ in self._contexts]
        rows = [tokens for _, tokens in self._contexts]
        if is_text := prompts.is_causal and prompts.embeds is None:
            rows = [lead.tolist() + tokens for lead, tokens in zip(leads, rows, strict=True)]
        rows = [x[:-1] if cut and len(x) > 1 else x for x, cut in zip(rows, has_space, strict=True)]
        if is_text:
            return routes.start_run(model, rows, self._step.scorer.spellings.longest)
        return routes.start_run_after(model, rows, leads)


def contexts_in(
    sequences: Tensor,
    rows: Sequence[int],
    lengths: Sequence[int],
    prompts: Prompts | None,
    start: int,
) -> list[Context]:
    """Cuts each of these rows' context out of a batch. Generated tokens begin at `start`."""
    n_prompts = len(sequences) if prompts is None or prompts.values is None else len(prompts.values)
    start = start if prompts is None or prompts.is_causal else 0
    return [
        Context(row * n_prompts // len(sequences), tokens[: length - start])
        for row, length, tokens in zip(rows, lengths, sequences[rows, start:].tolist(), strict=True)
    ]

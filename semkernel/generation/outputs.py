"""From what `generate` returned, or from nothing, to what was generated and what was kept of it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from semkernel.generation.history import History
from semkernel.generation.prompts import Inputs, Prompts


class Generation(NamedTuple):
    """The sequences of one call, and where the logits of their steps are kept."""

    sequences: Tensor  # [R, length], on the host
    prompt_length: int
    n_steps: int  # one more than the generated tokens, if the last of those is unknown
    prompts: Prompts | None
    rows: Tensor | None = None  # [R, steps]: each sequence's row in `logits`, or in the history
    logits: Sequence[Tensor] | None = None  # with `output_logits`

    @property
    def generated(self) -> Tensor:
        return self.sequences[:, self.prompt_length :]

    def has_ended(self, eos_token_ids: Sequence[int]) -> Tensor:
        """For each generated token, whether it or an earlier one ended the sequence."""
        tokens, prompts = self.generated, self.prompts
        eos_token_ids = (prompts and prompts.eos_token_ids) or eos_token_ids
        ends = torch.isin(tokens, torch.tensor(eos_token_ids))
        if prompts and prompts.pad_token_id is not None:
            # Padding follows a stopping criterion. Within the text, it is a token like any other.
            ends |= (tokens != prompts.pad_token_id).flip(1).cumsum(1).flip(1) == 0
        return ends.cumsum(1) > 0


def latest(history: History, first_step_only: bool, drafts_are_harmless: bool) -> Generation:
    """The latest call, as far as a processor sees it: not the last token, nor which beam won."""
    if not history.steps:
        raise ValueError(
            "there is no call to report on: pass this in generate's logits_processor first"
        )
    history.settle()
    call, sequences = history.call, history.input_ids.cpu()
    if call:
        call.padding.run(may_wait=True)
        if call.loop == "beams" and first_step_only:
            sequences = history.prompts_of_results()
        elif not (call.loop == "sample" or (call.loop == "assisted" and drafts_are_harmless)):
            raise ValueError(
                "only generate's output shows which beams or drafts were kept, so pass it; "
                "a pipeline gives it with return_tensors=True"
            )
    n_steps, rows = sequences.shape[1] + 1 - history.start, history.rows_of(sequences)
    return Generation(sequences, history.start, n_steps, call and call.prompts, rows[:, :n_steps])


def of_output(
    history: History, output: Any, inputs: Inputs | None, eos_token_ids: Sequence[int]
) -> Generation:
    """It has no `rows` if the output is of an earlier call, of which nothing is kept."""
    kept = of_latest_call(history, output, inputs, eos_token_ids)
    sequences = _sequences_in(output)
    prompts = None if inputs is None else Prompts(inputs, history.model)
    if kept and history.call:
        prompts = kept.prompts
    elif prompts:
        history.padding.check(prompts)
        length = prompts.length_in(sequences)  # which refuses another call's inputs

    if (logits := getattr(output, "logits", None)) is not None:
        # Beam search may run more steps than its best sequences are long.
        rows = getattr(output, "beam_indices", None)
        if rows is None:
            rows = torch.arange(len(logits[0]))[:, None].expand(-1, len(logits))
        if len(rows) != len(sequences):
            raise ValueError("the output's logits are not of its sequences; pass it whole")
        start = sequences.shape[1] - rows.shape[1]
        return Generation(sequences, start, rows.shape[1], prompts, rows.cpu(), logits)
    if kept:
        return kept._replace(prompts=prompts)
    if prompts is None:
        raise ValueError(
            "this output is not of the latest call, or does not show what the model was given; "
            "pass generate's inputs after it"
        )
    return Generation(sequences, length, sequences.shape[1] - length, prompts)


def of_latest_call(
    history: History, output: Any, inputs: Inputs | None, eos_token_ids: Sequence[int]
) -> Generation | None:
    """None unless the history holds every step of every sequence before its end."""
    sequences = _sequences_in(output)
    prompts = None if inputs is None else Prompts(inputs, history.model)
    history.settle()
    call, n_steps = history.call, sequences.shape[1] - history.start
    if not history.steps or n_steps <= 0:
        return None
    if call and not (prompts.are_among(call.prompts) if prompts else call.prompts.show_in_output):
        return None
    if not call and prompts and prompts.length_in(sequences) != history.start:
        return None
    rows = history.rows_of(sequences)
    rows = torch.nn.functional.pad(rows, (0, n_steps - rows.shape[1]), value=-1)
    generation = Generation(sequences, history.start, n_steps, call and call.prompts, rows)
    if (rows < 0)[~generation.has_ended(eos_token_ids)].any():
        return None
    if call:
        call.padding.run(may_wait=True)
    return generation


def _sequences_in(output: Any) -> Tensor:
    sequences = getattr(output, "sequences", output)
    if not isinstance(sequences, Tensor) or sequences.dim() != 2 or sequences.is_floating_point():
        shape = f" of shape {tuple(sequences.shape)}" if isinstance(sequences, Tensor) else ""
        raise TypeError(
            f"output must be all that generate returned, got {type(output).__name__}{shape}"
        )
    return sequences.cpu().long()

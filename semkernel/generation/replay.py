"""Recovering, from what `generate` returned, each sequence's state where its label began."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from semkernel.models import runs

_TEXT_INPUTS = {
    "input_ids",
    "inputs_embeds",
    "attention_mask",
    "decoder_input_ids",
    "token_type_ids",
}


class LabelStart(NamedTuple):
    row: int
    step: int


class Replay:
    def __init__(self, output: Any, inputs: Mapping[str, Any] | Tensor | None) -> None:
        if getattr(output, "logits", None) is None:
            raise ValueError(
                "label_probs needs the raw logits: call generate with output_logits=True "
                "and return_dict_in_generate=True"
            )
        self._logits: Sequence[Tensor] = output.logits
        self._inputs = {"input_ids": inputs} if isinstance(inputs, Tensor) else dict(inputs or {})
        self._sequences: list[list[int]] = output.sequences.tolist()
        beams = getattr(output, "beam_indices", None)
        self._beams: list[list[int]] | None = None if beams is None else beams.tolist()
        # Beam search may run more steps than its best sequences are long.
        n_steps = len(self._logits) if beams is None else beams.shape[1]
        self._prompt_length = output.sequences.shape[1] - n_steps
        self.generated = [sequence[self._prompt_length :] for sequence in self._sequences]

    def logits_at(self, row: int, step: int | None) -> Tensor | None:
        if step is None or step >= len(self.generated[row]):
            return None
        source = row if self._beams is None else self._beams[row][step]
        return self._logits[step][source] if source >= 0 else None

    def start_run(self, model: Any, starts: Sequence[LabelStart], longest_path: int) -> runs.Run:
        embeds = self._inputs.get("inputs_embeds")
        prompts = self._inputs.get("input_ids") if embeds is None else embeds
        if prompts is None:
            raise ValueError(
                "labels of several tokens need generate's inputs: label_probs(out, inputs)"
            )
        if unknown := sorted(self._inputs.keys() - _TEXT_INPUTS):
            raise ValueError(
                f"labels of several tokens cannot be scored with the inputs {unknown}; "
                "give each label a word of one token"
            )
        mask = self._inputs.get("attention_mask")
        mask = prompts.new_ones(prompts.shape[:2]).bool() if mask is None else mask.bool()
        sources = [start.row * len(prompts) // len(self._sequences) for start in starts]

        if model.config.is_encoder_decoder:
            name = "input_ids" if embeds is None else "inputs_embeds"
            inputs = {name: prompts[sources], "attention_mask": mask[sources].long()}
            decoded = [self._sequences[row][: self._prompt_length + step] for row, step in starts]
            return runs.EncoderDecoderRun(model, inputs, decoded)
        unpadded = [prompts[source][mask[source]] for source in sources]
        reasoning = [self.generated[row][:step] for row, step in starts]
        if embeds is not None:
            return runs.PlainRun(model, reasoning, unpadded)
        tokens = [prompt.tolist() + tail for prompt, tail in zip(unpadded, reasoning, strict=True)]
        return runs.start_run(model, tokens, longest_path)

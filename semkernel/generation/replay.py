"""Running the model again up to where each label began, for what one pass cannot tell."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from semkernel.generation.outputs import Generation
from semkernel.models import routes
from semkernel.models.output_head import input_device
from semkernel.models.runs import Run
from semkernel.scoring.paths import Request


class Replay:
    """Prompts run without their padding, and only once something is asked."""

    def __init__(
        self, model: Any, generation: Generation, steps: Sequence[int], longest_path: int
    ) -> None:
        """`steps` says how many tokens each sequence generated before its label."""
        self._model, self._generation = model, generation
        self._steps, self._longest_path = steps, longest_path
        self.was_extended = False

    @functools.cached_property
    def first(self) -> Tensor:
        return self._run.first().logits

    def extend(self, requests: Sequence[Request]) -> Tensor:
        self.was_extended = True
        return self._run.extend(requests)

    @functools.cached_property
    def _run(self) -> Run:
        model, generation, prompts = self._model, self._generation, self._generation.prompts
        if prompts is None or prompts.values is None:
            raise ValueError(
                "spellings of several tokens need generate's inputs: label_probs(out, inputs)"
            )
        if unknown := prompts.beyond_text():
            raise ValueError(
                f"the model cannot be run again with the inputs {unknown}, which spellings of "
                "several tokens need; give each label a word of one token, and set prune=0.1 to "
                "estimate its rarer spellings, such as in capitals"
            )
        values, sequences = prompts.values, generation.sequences.tolist()
        if len(sequences) % len(values):
            raise ValueError(f"{len(sequences)} sequences cannot come from {len(values)} prompts")
        mask, start = prompts.mask(), generation.prompt_length
        sources = [row * len(values) // len(sequences) for row in range(len(sequences))]
        before = [row[: start + step] for row, step in zip(sequences, self._steps, strict=True)]

        unpadded = [values[source][mask[source]].to(input_device(model)) for source in sources]
        if not prompts.is_causal:
            return routes.start_run_after(model, before, unpadded)
        tails = [row[start:] for row in before]
        if prompts.embeds is not None:
            return routes.start_run_after(model, tails, unpadded)
        tokens = [prompt.tolist() + tail for prompt, tail in zip(unpadded, tails, strict=True)]
        return routes.start_run(model, tokens, self._longest_path)

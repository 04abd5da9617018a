"""Semantic Softmax at every step of a generation that it leaves alone."""

import math
import warnings
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from semkernel.errors import SemkernelWarning
from semkernel.generation import outputs
from semkernel.generation.base import RecordingProcessor
from semkernel.generation.calls import Calls, step_over
from semkernel.generation.prompts import Inputs, as_ids
from semkernel.models.output_head import output_embeddings
from semkernel.models.responses import scorer_for
from semkernel.scoring.labels import Labels
from semkernel.scoring.neighbours import Form
from semkernel.scoring.recipe import Method, Recipe, TopK
from semkernel.scoring.scorer import Reading, Scorer
from semkernel.scoring.spellings import Spellings


class Trace(NamedTuple):
    """What `SemanticMonitor.trace` returns. Step t is the one that chose generated token t.

    Attributes:
        probs: `[sequences, steps, L]`, the labels' probabilities for that token.
        label_mass: `[sequences, steps]`, the probability that their own tokens hold together.
            Where it is low, `probs` says little.
    """

    probs: Tensor
    label_mass: Tensor


class SemanticMonitor(RecordingProcessor):
    """Records the labels' probabilities at each step of `generate`. Build it with `from_model`.

    It changes no score, and keeps a few numbers for each label, row and step of the latest call.

    Attributes:
        labels: the L names, in the order of the trace's columns.

    Example:
        >>> import semkernel as sk, transformers as hf
        >>> model = hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        >>> tokenizer = hf.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
        >>> monitor = sk.SemanticMonitor.from_model(model, tokenizer, ["yes", "no"])
        >>> inputs = tokenizer("Ice: yes. Snow: yes. Frost", return_tensors="pt")
        >>> out = model.generate(**inputs, logits_processor=[monitor], max_new_tokens=3)
        >>> tokenizer.decode(out[0, -3:]), monitor.trace().label_mass > 0.5
        (': yes.', tensor([[False,  True, False]]))
    """

    def __init__(self, model: Any, scorer: Scorer) -> None:
        spellings, self._scorer = scorer.spellings, scorer
        super().__init__(list(spellings.labels.values), Calls(model, spellings.tokenizer))

    @classmethod
    def from_model(
        cls,
        model: Any,
        tokenizer: Any,
        labels: Labels,
        *,
        method: Method = "auto",
        k: TopK = "auto",
        tau: float | None = None,
        form: Form = "prepared",
        backend: str = "auto",
    ) -> Self:
        """Read the model's head and spell the labels.

        A step shows one token, so only own tokens and their neighbours count.

        Args:
            model, tokenizer, labels, method, k, tau, form, backend: as for
                `SemanticLogitsProcessor.from_model`.

        Returns:
            The monitor, for any place in `generate`'s `logits_processor`.

        Raises:
            TypeError: the labels are not strings, or the tokenizer is not a fast one.
            ValueError: an option is out of range, or a label has no token of its own.
        """
        recipe, embeddings = Recipe.resolve(method, k, tau), output_embeddings(model)
        spellings = Spellings(tokenizer, labels, len(embeddings))
        owned = zip(spellings.names, spellings.own_tokens, strict=True)
        if lacking := [name for name, tokens in owned if not tokens]:
            raise ValueError(
                f"the labels {lacking} take several tokens, and a step shows one; "
                'give each a shorter word, as in {"lost card": "lost"}'
            )
        return cls(model, scorer_for(model, embeddings, spellings, recipe, form, backend))

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """Record one step. `generate` calls this.

        Args:
            input_ids, scores: as for `SemanticLogitsProcessor`.

        Returns:
            `scores` itself.

        Raises:
            ValueError: as for `SemanticLogitsProcessor`.
        """
        self._scorer.check_width(scores)
        step = step_over(scores)
        history = self._calls.to_extend(input_ids, step)
        history.add(input_ids)
        if not (step and step.is_draft):
            logits = scores if step is None or step.logits is None else step.logits
            logits = self._scorer.within_reach(logits.detach())
            history.steps[-1].reading = self._scorer.read(logits)
        return scores

    def trace(self, output: Any = None, inputs: Inputs | None = None) -> Trace:
        """The latest call's steps, from the raw logits.

        Args:
            output: what `generate` returned. Needed under beams and assisted decoding, where only
                it shows which steps were kept.
            inputs: what it was given. Needed with `output`, unless that begins with them.

        Returns:
            A `Trace` in float32, with NaN after a sequence's end.

        Raises:
            TypeError: `output` is not what `generate` returns.
            ValueError: there was no call, or `output` is needed and is missing or of another call.
        """
        history = self._calls.to_report(output)
        ends = as_ids(self._scorer.spellings.tokenizer.eos_token_id)
        if output is None:
            generation = outputs.latest(history, first_step_only=False, drafts_are_harmless=False)
        elif kept := outputs.of_latest_call(history, output, inputs, ends):
            generation = kept
        else:
            raise ValueError(
                "this output is not of the latest call, the only one that is kept, or does not "
                "show what the model was given; then pass generate's inputs after it"
            )
        if history.call and not history.call.loop:
            warnings.warn(
                "this decoding loop does not show its raw logits, so the trace is of the scores "
                "that earlier logits processors have left",
                SemkernelWarning,
                stacklevel=2,
            )

        assert generation.rows is not None
        rows, parts = generation.rows.to(self._scorer.own.device), []
        for step, at_step in zip(history.steps, rows.T, strict=False):
            assert step.reading is not None
            reading = Reading(*(each[at_step + (step.first_row or 0)] for each in step.reading))
            scored = self._scorer.score_reading(reading, torch.full_like(reading.own, -math.inf))
            parts.append((scored.scores.softmax(-1), scored.label_mass))
        probs, mass = (torch.stack(each, 1) for each in zip(*parts, strict=True))
        is_past_end = torch.nn.functional.pad(generation.has_ended(ends), (1, 0))
        has_ended = is_past_end[:, : len(parts)].to(rows.device) | (rows[:, : len(parts)] < 0)
        probs[has_ended], mass[has_ended] = math.nan, math.nan
        # So as not to wait for a GPU, `generate` may take a step too many, and undo it.
        n_steps = len(parts) if output is not None else int((~has_ended).any(0).sum())
        return Trace(probs[:, :n_steps], mass[:, :n_steps])

"""Semantic Softmax at every step of a generation that it leaves alone."""

import math
import warnings
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from semkernel.errors import SemkernelWarning
from semkernel.generation.base import RecordingProcessor, scorer_for
from semkernel.generation.history import packed, unpacked
from semkernel.generation.label_step import as_table
from semkernel.generation.padding import mixes_regimes
from semkernel.generation.prompts import Inputs, Prompts, as_ids
from semkernel.generation.recorder import Recorder, checked_sequences
from semkernel.models.output_head import output_embeddings
from semkernel.scoring.labels import Labels
from semkernel.scoring.neighbours import Form
from semkernel.scoring.recipe import Method, Recipe, TopK
from semkernel.scoring.scorer import Scorer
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

    Examples:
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
        recorder = Recorder(model, spellings.tokenizer)
        super().__init__(list(spellings.labels.values), recorder, spellings.vocab)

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
        self._check_width(scores)
        history, step = self._recorder.step(input_ids, scores)
        raw, scorer = self._recorder.watch.raw_step(input_ids), self._scorer
        # A draft's step has no raw logits either. If it is kept, it comes again with the model's.
        if history.call and not (raw or history.call.has_drafts or step.parents):
            warnings.warn(
                "this decoding loop does not keep the model's raw logits, so the trace is of the "
                "scores that earlier logits processors have left",
                SemkernelWarning,
                stacklevel=2,
            )
        if not step.parents and mixes_regimes(self._recorder.model, history.prompts, 0):
            raise ValueError(
                "the longest prompt changes this model's rotary frequencies for the whole batch, "
                "and so the others' traces; batch those past original_max_position_embeddings apart"
            )
        reading = scorer.read(scorer.within_reach(raw.logits if raw else scores.detach()))
        no_paths = reading.own.new_full((len(scores), len(self.labels)), -math.inf)
        table = as_table(scorer.score_reading(reading, no_paths))
        history.rows.update(zip(step.keys, packed(table), strict=True))
        return scores

    def trace(self, output: Any = None, inputs: Inputs | None = None) -> Trace:
        """The latest call's steps, from the raw logits.

        Args:
            output, inputs: what `generate` returned, and what it was given. They are needed only
                if threads share the monitor.

        Returns:
            A `Trace` in float32, with NaN after a sequence's end.

        Raises:
            TypeError: `output` is not what `generate` returns.
            ValueError: there was no call, or `output` is of another call.
        """
        recorder = self._recorder
        if output is None:
            history = recorder.only_call()
            generation = history.generation()
        else:
            if isinstance(output, list):
                raise TypeError("a trace is of one batch; give a pipeline one, and call trace()")
            prompts = None if inputs is None else Prompts(inputs, recorder.model)
            found = recorder.find(checked_sequences(output), prompts)
            if found is None or not found[0].rows:
                raise ValueError(
                    "this output is not of the latest call, the only one that is kept; pass what "
                    "generate returned, and not a copy"
                )
            history, generation = found
        ends = as_ids(self._scorer.spellings.tokenizer.eos_token_id)
        has_ended = history.is_past_end(generation, ends)
        n_steps = int((~has_ended).any(0).sum()) if output is None else has_ended.shape[1]
        keys, width = generation.keys[:, :n_steps], len(self.labels) + 1
        table = unpacked([history.rows.get(key) for key in keys.ravel().tolist()], width)
        table = table.view(*keys.shape, width)
        table[torch.from_numpy(has_ended[:, :n_steps])] = math.nan
        table = table.to(self._scorer.own.device)
        return Trace(table[..., :-1], table[..., -1])

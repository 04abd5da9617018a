"""Semantic Softmax inside `model.generate`."""

from collections.abc import Sequence
from typing import Any, Self

from torch import Tensor

from semkernel.generation import reports
from semkernel.generation.base import SteeringProcessor, scorer_for
from semkernel.generation.guide import Guide, resolve_eos_token_ids
from semkernel.generation.label_step import LabelStep
from semkernel.generation.phrase import phrase_of
from semkernel.generation.prompts import Inputs
from semkernel.generation.results import LabelResult, results_of
from semkernel.generation.states import End, Undecided, Way
from semkernel.models.output_head import output_embeddings
from semkernel.scoring.label_mass import warn_of_low_mass
from semkernel.scoring.labels import Labels
from semkernel.scoring.neighbours import Form
from semkernel.scoring.paths import DEFAULT_PRUNE, checked_prune
from semkernel.scoring.recipe import Method, Recipe, TopK
from semkernel.scoring.spellings import Spellings


class SemanticLogitsProcessor(SteeringProcessor):
    """Makes `generate` emit one whole label and stop. Build it with `from_model`.

    Greedy search writes the label that `label_probs` ranks first, and sampling draws one by those
    probabilities. It may be reused from call to call, and shared by threads.

    Attributes:
        labels: the L labels, in the order of `label_probs`' columns.
        max_new_tokens: enough steps for the budget, any label and the end of the sequence.

    Examples:
        >>> import semkernel as sk, transformers as hf
        >>> model = hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        >>> tokenizer = hf.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
        >>> processor = sk.SemanticLogitsProcessor.from_model(model, tokenizer, ["yes", "no"])
        >>> inputs = tokenizer("Ice: yes. Snow: yes. Frost:", return_tensors="pt")
        >>> steps = processor.max_new_tokens
        >>> out = model.generate(**inputs, logits_processor=[processor], max_new_tokens=steps)
        >>> tokenizer.decode(out[0], skip_special_tokens=True)
        'Ice: yes. Snow: yes. Frost: yes'
        >>> processor.label_probs(out) > 0.5, processor.label_mass(out) > 0.5
        (tensor([[ True, False]]), tensor([True]))
        >>> [result] = processor.results(out)
        >>> result.prediction, result.probs["yes"] > 0.5
        ('yes', True)
        >>> processor.label_probs(model(**inputs), inputs) > 0.5  # of a plain forward pass
        tensor([[ True, False]])
    """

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
        after: str | None = None,
        budget: int | None = None,
        form: Form = "prepared",
        backend: str = "auto",
        eos_token_id: int | Sequence[int] | None = None,
        prune: float = DEFAULT_PRUNE,
    ) -> Self:
        """Read the model's head and spell the labels.

        With `"auto"` it also runs the model once on each label's words, to learn their neighbours.

        Args:
            model: a causal or encoder-decoder transformers model.
            tokenizer: its fast tokenizer.
            labels: strings, numbers, booleans or enums; or a mapping from each to the words that
                stand for it.
            method: `"constrained"`, `"semantic"` (the published equations) or `"auto"`.
            k: how many tokens may vote: by default 200 with `method="auto"`, and else 50. `None`
                stands for the whole vocabulary.
            tau: the cosine that a voter must exceed; by default the method's own.
            after: let the model write freely until it has generated this text.
            budget: how many tokens it may write freely. Then, or as soon as it would stop, the text
                in `after` is written for it.
            form: `"prepared"` computes the weights once; `"fused"` reads the head at each call.
                `"auto"` has a table of its own, and so is always prepared.
            backend: as for `semantic_softmax`.
            eos_token_id: needed only if `generate` is given another than the model's.
            prune: a spelling of several tokens is not followed once it holds no more than this
                share of the labels' probability. 0 follows them all.

        Returns:
            The processor, for `generate`'s `logits_processor`.

        Raises:
            TypeError: a label is of another type, or the tokenizer is not a fast one.
            ValueError: an option is out of range, the head cannot be read, a word has no tokens, or
                two labels tokenise alike.
        """
        recipe, prune = Recipe.resolve(method, k, tau), checked_prune(prune)
        embeddings = output_embeddings(model)
        spellings = Spellings(tokenizer, labels, len(embeddings))
        eos_token_ids = resolve_eos_token_ids(eos_token_id, model, tokenizer)
        phrase = phrase_of(after, budget, tokenizer, len(embeddings), eos_token_ids)
        scorer = scorer_for(model, embeddings, spellings, recipe, form, backend)
        styles = [
            [Way((*tokens, eos_token_ids[0]), End.DONE, label) for label, tokens in enumerate(each)]
            for each in (spellings.as_given(with_space=True), spellings.as_given(with_space=False))
        ]
        label_steps = [LabelStep(scorer, prune, skips_a_space=True)]
        guide = Guide(model, tokenizer, Undecided(0, styles), label_steps, eos_token_ids, phrase)
        longest = max(len(way.tokens) for ways in styles for way in ways)
        return cls(
            list(spellings.labels.values), guide, len(embeddings), longest, len(spellings.names)
        )

    def results(self, output: Any = None, inputs: Inputs | None = None) -> list[LabelResult]:
        """Each sequence's likeliest label, and the probabilities by label.

        Args:
            output, inputs: as for `label_probs`.

        Returns:
            A `LabelResult` for each sequence.

        Raises:
            TypeError, ValueError: as for `label_probs`.
        """
        scores = self._scores(output, inputs)
        warn_of_low_mass(scores[:, -1].tolist(), is_users_prompt=True)
        return results_of(self.labels, scores)

    def label_probs(self, output: Any = None, inputs: Inputs | None = None) -> Tensor:
        """Probabilities from the raw logits, whatever the sampling settings and penalties.

        Args:
            output: what `generate` or a pipeline returned; by default, the latest call is meant. Or
                a forward pass's output, or its logits `[B, T, V]` or `[B, V]`, for the next token.
            inputs: what the model was given. Needed for a forward pass, and for sequences that
                `generate` did not return with this processor.

        Returns:
            Float32 `[sequences, L]`. A sequence that never reached its label gets NaN.

        Raises:
            TypeError: `output` is none of those.
            ValueError: `output` or `inputs` is needed and is missing, they do not belong together,
                the padding changes the answers, or the model cannot be run again with them.
        """
        scores = self._scores(output, inputs)
        warn_of_low_mass(scores[:, -1].tolist(), is_users_prompt=True)
        return scores[:, :-1].contiguous()

    def label_mass(self, output: Any = None, inputs: Inputs | None = None) -> Tensor:
        """The probability that the model put on the labels' own spellings.

        Args:
            output, inputs: as for `label_probs`.

        Returns:
            Float32 `[sequences]`. It is low if the prompt does not lead to the labels.

        Raises:
            TypeError, ValueError: as for `label_probs`.
        """
        return self._scores(output, inputs)[:, -1].contiguous()

    def backend_in_use(self) -> str:
        """The backend that counts the votes, found by running one row.

        Returns:
            `"triton"`, `"cuda"`, `"cpu"` or `"torch"`.
        """
        return self._guide.label_steps[0].scorer.backend_in_use()

    def _scores(self, output: Any, inputs: Inputs | None) -> Tensor:
        logits, guide = getattr(output, "logits", output), self._guide
        if isinstance(logits, Tensor) and logits.is_floating_point():
            self._check_width(logits)
            report = reports.of_forward_pass(guide, logits, inputs)
        else:
            report = reports.of_generation(guide, output, inputs)
        reports.warn_of_missing(
            guide, report.is_cut, "their label, and get NaN", self.max_new_tokens
        )
        return report.scores[0].to(guide.label_steps[0].scorer.own.device)

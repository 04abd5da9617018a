"""Several labels from one generation, as a JSON object."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from torch import Tensor

from semkernel.generation import probabilities
from semkernel.generation.automaton import State
from semkernel.generation.base import SteeringProcessor
from semkernel.generation.guide import Guide, resolve_eos_token_ids
from semkernel.generation.json_object import FieldSpellings, Values
from semkernel.generation.label_step import LabelStep
from semkernel.generation.phrase import phrase_of
from semkernel.generation.prompts import Inputs
from semkernel.models.output_head import output_embeddings
from semkernel.models.responses import scorer_for
from semkernel.scoring.label_mass import warn_of_low_mass
from semkernel.scoring.neighbours import Form
from semkernel.scoring.paths import DEFAULT_PRUNE, checked_prune
from semkernel.scoring.recipe import Method, Recipe, TopK
from semkernel.scoring.scorer import LabelScores


class SemanticFieldsProcessor(SteeringProcessor):
    """Makes `generate` emit a JSON object with one label in each field. Build it with `from_model`.

    It may be reused from call to call, and shared by threads.

    Attributes:
        labels: each field's labels as they were given, in the order of `field_probs`' columns.
        max_new_tokens: enough steps for the budget, any object and the end of the sequence.

    Example:
        >>> import semkernel as sk, transformers as hf
        >>> model = hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        >>> tokenizer = hf.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
        >>> labels = {"wet": [True, False], "taste": ["salty", "sweet"]}
        >>> fields = sk.SemanticFieldsProcessor.from_model(model, tokenizer, labels)
        >>> prompt = 'Sea: {"wet": true, "taste": "salty"}\\nOcean: '
        >>> inputs = tokenizer(prompt, return_tensors="pt")
        >>> steps = fields.max_new_tokens
        >>> out = model.generate(**inputs, logits_processor=[fields], max_new_tokens=steps)
        >>> tokenizer.decode(out[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)
        '{"wet": true, "taste": "salty"}'
        >>> fields.field_probs(out)["taste"] > 0.5
        tensor([[ True, False]])
    """

    @classmethod
    def from_model(
        cls,
        model: Any,
        tokenizer: Any,
        fields: Mapping[str, Values],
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
        """Read the model's head, and spell each field's labels where they stand in the object.

        Args:
            model, tokenizer: as for `SemanticLogitsProcessor.from_model`.
            fields: each key, in the order of writing, with its labels: strings, numbers, booleans
                or None, or a mapping from each of those to further words that count for it.
            method, k, tau, after, budget, form, backend, eos_token_id, prune: as for
                `SemanticLogitsProcessor.from_model`.

        Returns:
            The processor, for `generate`'s `logits_processor`.

        Raises:
            TypeError: a key is not a string, or JSON has no such label.
            ValueError: there is no field, an option is out of range, the tokenizer cannot write the
                object, or two labels of a field tokenise alike.
        """
        if not isinstance(fields, Mapping) or not all(isinstance(key, str) for key in fields):
            raise TypeError(f"fields must map each key, a string, to its labels, got {fields!r}")
        if not fields:
            raise ValueError("fields must hold at least one key")
        recipe, prune = Recipe.resolve(method, k, tau), checked_prune(prune)
        embeddings = output_embeddings(model)
        spelled, vocab = {}, len(embeddings)
        for index, (key, values) in enumerate(fields.items()):
            ends = index == 0, index == len(fields) - 1
            try:
                spelled[key] = FieldSpellings(tokenizer, key, values, vocab, *ends)
            except (TypeError, ValueError) as error:
                kind = TypeError if isinstance(error, TypeError) else ValueError
                raise kind(f"field {key!r}: {error}") from error
        eos_token_ids = resolve_eos_token_ids(eos_token_id, model, tokenizer)
        phrase = phrase_of(after, budget, tokenizer, vocab, eos_token_ids)

        done = State(offered=eos_token_ids[:1])
        start = State(dict.fromkeys(eos_token_ids, done), done.offered)
        for index, each in reversed(list(enumerate(spelled.values()))):
            start = each.states(index, then=start)
        label_steps = [
            LabelStep(scorer_for(model, embeddings, each, recipe, form, backend), each.written)
            for each in spelled.values()
        ]
        guide = Guide(model, start, done, label_steps, eos_token_ids, phrase)
        return cls({key: each.values for key, each in spelled.items()}, guide, prune)

    def field_probs(self, output: Any = None, inputs: Inputs | None = None) -> dict[str, Tensor]:
        """Each field's probabilities from the raw logits, given the fields written before it.

        Args:
            output: what `generate` returned; by default, the latest call is meant.
            inputs: as for `SemanticLogitsProcessor.label_probs`.

        Returns:
            Float32 `[sequences, labels]` for each key; NaN where a sequence ended before it.

        Raises:
            TypeError, ValueError: as for `SemanticLogitsProcessor.label_probs`.
        """
        scored = self._score(output, inputs)
        for key, each in scored.items():
            warn_of_low_mass(each.label_mass.tolist(), of=f"field {key!r} of ")
        return {key: each.scores.softmax(-1) for key, each in scored.items()}

    def field_mass(self, output: Any = None, inputs: Inputs | None = None) -> dict[str, Tensor]:
        """The probability that the model put on each field's labels.

        Args:
            output, inputs: as for `field_probs`.

        Returns:
            Float32 `[sequences]` for each key. It is low if the prompt does not list the labels.

        Raises:
            TypeError, ValueError: as for `field_probs`.
        """
        return {key: each.label_mass for key, each in self._score(output, inputs).items()}

    def _score(self, output: Any, inputs: Inputs | None) -> dict[str, LabelScores]:
        scored = probabilities.of_generation(self._guide, output, inputs, self._prune)
        return dict(zip(self.labels, scored, strict=True))

"""Several labels and free strings from one generation, as a JSON object."""

import json
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Self

from torch import Tensor

from semkernel.errors import SemkernelWarning
from semkernel.generation import reports
from semkernel.generation.base import SteeringProcessor, scorer_for
from semkernel.generation.guide import Guide, resolve_eos_token_ids
from semkernel.generation.json_object import JsonObject
from semkernel.generation.json_schema import fields_of, is_pydantic_model
from semkernel.generation.label_step import LabelStep
from semkernel.generation.phrase import phrase_of
from semkernel.generation.prompts import Inputs
from semkernel.generation.results import LabelResult, results_of
from semkernel.models.output_head import output_embeddings
from semkernel.scoring.label_mass import warn_of_low_mass
from semkernel.scoring.neighbours import Form
from semkernel.scoring.paths import DEFAULT_PRUNE, checked_prune
from semkernel.scoring.recipe import Method, Recipe, TopK


class SemanticFieldsProcessor(SteeringProcessor):
    """Makes `generate` emit a JSON object, with probabilities for its fields. Use `from_model`.

    It may be reused from call to call, and shared by threads.

    Attributes:
        labels: each field's labels, in the order of `field_probs`' columns. A free string has none,
            unless it is optional: then they are `str` and None.
        max_new_tokens: enough steps for the budget, the object and the end of the sequence. A
            string has enough for its `maxLength`, or else 256.

    Examples:
        >>> import pydantic, semkernel as sk, transformers as hf
        >>> class Water(pydantic.BaseModel):
        ...     wet: bool
        ...     taste: str = pydantic.Field(max_length=20)
        >>> model = hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        >>> tokenizer = hf.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
        >>> fields = sk.SemanticFieldsProcessor.from_model(model, tokenizer, Water)
        >>> prompt = 'Sea: {"wet": true, "taste": "salty"}\\nOcean: '
        >>> inputs = tokenizer(prompt, return_tensors="pt")
        >>> steps = fields.max_new_tokens
        >>> out = model.generate(**inputs, logits_processor=[fields], max_new_tokens=steps)
        >>> fields.parse(out)
        [Water(wet=True, taste='salty')]
        >>> fields.results(out)[0]["wet"].probs[True] > 0.5, fields.field_probs(out)["wet"] > 0.5
        (True, tensor([[ True, False]]))
    """

    _pydantic_model: Any = None

    @classmethod
    def from_model(
        cls,
        model: Any,
        tokenizer: Any,
        fields: Mapping[str, Any] | type,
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
            fields: a Pydantic model, or its JSON schema. Or each key, in the order of writing, with
                its labels: strings, numbers, booleans, None or an enum's members, or a mapping from
                each of those to further words that count for it; or with a type, such as `str`.
            method, k, tau, after, budget, form, backend, eos_token_id, prune: as for
                `SemanticLogitsProcessor.from_model`.

        Returns:
            The processor, for `generate`'s `logits_processor`.

        Raises:
            TypeError: a key is not a string, or JSON has no such label.
            ValueError: there is no field, a field's type or constraint is not supported, an option
                is out of range, the tokenizer cannot write the object, or two labels of a field
                tokenise alike.
        """
        if not (described := fields_of(fields)):
            raise ValueError("fields must hold at least one key")
        recipe, prune = Recipe.resolve(method, k, tau), checked_prune(prune)
        embeddings = output_embeddings(model)
        vocab = len(embeddings)
        eos_token_ids = resolve_eos_token_ids(eos_token_id, model, tokenizer)
        phrase = phrase_of(after, budget, tokenizer, vocab, eos_token_ids)
        answer = JsonObject(tokenizer, described, vocab, eos_token_ids)

        label_steps = []
        for spellings in answer.spellings.values():
            # An opening quote has no neighbours.
            own = Recipe.resolve("constrained", k, None) if str in spellings.values else recipe
            scorer = scorer_for(model, embeddings, spellings, own, form, backend)
            label_steps.append(LabelStep(scorer, prune))
        guide = Guide(model, tokenizer, answer.start, label_steps, eos_token_ids, phrase)
        labels = {key: spellings.values for key, spellings in answer.spellings.items()}
        n_answers = math.inf if answer.has_strings else math.prod(map(len, labels.values()))
        processor = cls(labels, guide, vocab, answer.max_new_tokens, n_answers)
        processor._pydantic_model = fields if is_pydantic_model(fields) else None
        return processor

    def parse(self, output: Any = None, inputs: Inputs | None = None) -> list[Any]:
        """The object that each sequence wrote.

        Args:
            output, inputs: as for `field_probs`.

        Returns:
            Instances of the Pydantic model, or else dicts. A sequence that was cut short gets None.

        Raises:
            TypeError, ValueError: as for `field_probs`.
        """
        guide, objects = self._guide, list[Any]()
        report = reports.of_generation(guide, output, inputs)
        if report.n_hurried:
            warnings.warn(
                f"in {report.n_hurried} of {len(report.generated)} sequences a string was ended "
                "early, for the object to fit in generate's max_new_tokens; raise that for more",
                SemkernelWarning,
                stacklevel=2,
            )
        for generated in report.generated:
            tokens = reports.answer_in(guide, generated)
            text = guide.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
            try:
                written = json.loads(text)
            except json.JSONDecodeError:
                objects.append(None)
            else:
                model = self._pydantic_model
                objects.append(model.model_validate_json(text) if model else written)
        is_cut, what = [each is None for each in objects], "their object did, and get None"
        reports.warn_of_missing(guide, is_cut, what, self.max_new_tokens, stacklevel=3)
        return objects

    def results(
        self, output: Any = None, inputs: Inputs | None = None
    ) -> list[dict[str, LabelResult]]:
        """Each sequence's probabilities, by field and label.

        Args:
            output, inputs: as for `field_probs`.

        Returns:
            For each sequence, a `LabelResult` for each key in `labels`.

        Raises:
            TypeError, ValueError: as for `field_probs`.
        """
        report = self._report(output, inputs, warns_of_low_mass=True)
        by_field = list(map(results_of, self.labels.values(), report.scores))
        return [
            {key: results[row] for key, results in zip(self.labels, by_field, strict=True)}
            for row in range(len(report.generated))
        ]

    def field_probs(self, output: Any = None, inputs: Inputs | None = None) -> dict[str, Tensor]:
        """Each field's probabilities from the raw logits, given the fields written before it.

        Args:
            output: what `generate` or a pipeline returned; by default, the latest call is meant.
            inputs: as for `SemanticLogitsProcessor.label_probs`.

        Returns:
            Float32 `[sequences, labels]` for each key; NaN where a sequence ended before it.

        Raises:
            TypeError, ValueError: as for `SemanticLogitsProcessor.label_probs`.
        """
        scores = self._report(output, inputs, warns_of_low_mass=True).scores
        return {key: x[:, :-1].contiguous() for key, x in zip(self.labels, scores, strict=True)}

    def field_mass(self, output: Any = None, inputs: Inputs | None = None) -> dict[str, Tensor]:
        """The probability that the model put on each field's labels.

        Args:
            output, inputs: as for `field_probs`.

        Returns:
            Float32 `[sequences]` for each key. It is low if the prompt does not list the labels.

        Raises:
            TypeError, ValueError: as for `field_probs`.
        """
        scores = self._report(output, inputs, warns_of_low_mass=False).scores
        return {key: x[:, -1].contiguous() for key, x in zip(self.labels, scores, strict=True)}

    def _report(
        self, output: Any, inputs: Inputs | None, warns_of_low_mass: bool
    ) -> reports.Report:
        """Gets each field's scores, and warns of the sequences that ended before one."""
        guide = self._guide
        report = reports.of_generation(guide, output, inputs)
        reports.warn_of_missing(guide, report.is_cut, "a label, and get NaN", self.max_new_tokens)
        if warns_of_low_mass:
            for key, scores in zip(self.labels, report.scores, strict=True):
                mass = scores[:, -1].tolist()
                warn_of_low_mass(mass, is_users_prompt=True, stacklevel=4, of=f"field {key!r} of ")
        pairs = zip(report.scores, guide.label_steps, strict=True)
        return report._replace(scores=[x.to(step.scorer.own.device) for x, step in pairs])

"""What a text-classification model's config says of its labels, and of the rows that it reads."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ValidationError

from semkernel._utils.schema import first_fault
from semkernel.errors import InputError
from semkernel.scoring.labels import LabelSet, fold, restored

CONFIG_KEY = "semkernel"
_SUFFIX = "ForSequenceClassification"
_NAMED = 6


class Provenance(BaseModel):
    """What `train` and `distil` add to a model's config, under `CONFIG_KEY`.

    Attributes:
        values: by name, the labels that were given as numbers or booleans.
        columns: the fields that it was trained on; none if it was trained on strings.
    """

    values: dict[str, bool | int | float] = {}
    other: str | None = None
    columns: list[str]


class Classes(NamedTuple):
    """A model's own labels, in the order of its logits."""

    labels: LabelSet
    multi_label: bool
    provenance: Provenance | None  # None for a model that was trained elsewhere

    @classmethod
    def of(cls, config: Any, architectures: Sequence[str], name: str) -> "Classes | None":
        """Reads a config. It gives None for any other kind of model."""
        if not any(each.endswith(_SUFFIX) for each in architectures):
            return None
        multi_label = config.problem_type == "multi_label_classification"
        if config.problem_type == "regression" or (config.num_labels < 2 and not multi_label):
            raise InputError(f"{name} gives a score, and no probabilities of labels")
        noted = getattr(config, CONFIG_KEY, None)
        try:
            provenance = None if noted is None else Provenance.model_validate(noted)
            values = provenance.values if provenance else {}
            names = [config.id2label[number] for number in range(config.num_labels)]
            labels = LabelSet([restored(each, values.get(each, each)) for each in names])
        except (ValueError, TypeError, KeyError) as error:
            fault = first_fault(error) if isinstance(error, ValidationError) else error
            raise InputError(f"the config of {name} is damaged: {fault}") from error
        return cls(labels, multi_label, provenance)

    @property
    def other(self) -> str | None:
        other = self.provenance and self.provenance.other
        return other if other in self.labels.names else None  # it may have been renamed since

    @property
    def form(self) -> Literal["strings", "records"] | None:
        """What it was trained on, if that is known."""
        if self.provenance is None:
            return None
        return "records" if self.provenance.columns else "strings"

    def numbers_of(self, labels: LabelSet) -> list[int]:
        """Finds each label's logit. They must be its own labels, in any order."""
        own = self.labels
        found = [own.index(name) for name in labels.names if name in own]
        if len(found) == len(labels.names) and sorted(found) == list(range(len(own.names))):
            return found
        named = ", ".join(own.names[:_NAMED]) + ", …" * (len(own.names) > _NAMED)
        raise InputError(
            "the model has no language-model head, and gives only the labels that it was trained "
            f"on ({named}); leave the labels out, or for others name a language model, such as "
            "google/flan-t5-base"
        )

    def columns_for(self, given: Sequence[str] | None) -> list[str] | None:
        """Gives the fields to read. A lone one is shown without its name, so any may stand in."""
        own = self.provenance.columns if self.provenance else None
        if given is None:
            return own or None
        if own is None or (len(own) < 2 and len(given) == 1):
            return list(given)
        if set(given) != set(own):
            trained = ", ".join(own) or "one text"
            raise InputError(f"the model was trained on {trained}, and not on {', '.join(given)}")
        return own


def is_nli(names: Sequence[str]) -> bool:
    """Whether a model with these labels tells if one text follows from another."""
    return any(fold(name).startswith("entail") for name in names)

"""The report of a fit: what it was given, and its held-out accuracy."""

from dataclasses import dataclass, field
from typing import Any

from semkernel.scoring.labels import name_of

_MOST_NAMED = 30


@dataclass(frozen=True)
class FitReport:
    """What `Classifier.fit` was given, and how well it did. It prints as sentences.

    Attributes:
        n_texts: the rows that were fitted on.
        counts: for each label, the rows that have it as their answer. Empty without answers.
        held_out_accuracy: the share of rows that are right under a fit that did not see them, nor a
            copy of them. With `multi_label`, all of a row's labels must be. None without answers.
        unfitted_accuracy: the share of the same rows that are right without a fit.
        n_held_out: how many rows those are.

    Examples:
        >>> import semkernel as sk
        >>> print(sk.FitReport(40, {"joy": 30, "anger": 10, "fear": 0}, 0.9, 0.75, 40))
        Classes: joy 30, anger 10. No example of: fear.
        Accuracy: 90.0% with the fit, and 75.0% without it.
        That is on 40 of the texts, each scored by a fit that did not see it.
    """

    n_texts: int
    counts: dict[Any, int] = field(default_factory=dict)
    held_out_accuracy: float | None = None
    unfitted_accuracy: float | None = None
    n_held_out: int = 0

    @property
    def without_example(self) -> list[Any]:
        """The labels that no row has as its answer. The fit takes them to be rare."""
        return [label for label, count in self.counts.items() if not count]

    def __str__(self) -> str:
        if self.held_out_accuracy is None:
            return f"Fitted on {self.n_texts:,} texts without answers, so its accuracy is unknown."
        ranked = sorted(self.counts.items(), key=lambda pair: -pair[1])
        lines = f"Classes: {in_brief([f'{name_of(label)} {n:,}' for label, n in ranked if n])}."
        if self.without_example:
            lines += f" No example of: {in_brief([str(name_of(x)) for x in self.without_example])}."
        return (
            f"{lines}\nAccuracy: {self.held_out_accuracy:.1%} with the fit, and "
            f"{self.unfitted_accuracy:.1%} without it.\nThat is on {self.n_held_out:,} of the "
            "texts, each scored by a fit that did not see it."
        )


def in_brief(items: list[str]) -> str:
    """Joins the first items with commas, and counts the rest."""
    more = f" and {len(items) - _MOST_NAMED:,} more" * (len(items) > _MOST_NAMED)
    return (", ".join(items[:_MOST_NAMED]) or "none") + more

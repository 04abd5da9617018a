"""Warning that a model put next to none of its probability on the labels."""

import warnings
from collections.abc import Sequence

from semkernel.errors import SemkernelWarning

LOW_LABEL_MASS = 0.001  # a mass of 1% can still classify well
_ROWS_NAMED = 10


def warn_of_low_mass(label_mass: Sequence[float], stacklevel: int = 3, of: str = "") -> None:
    """Names the rows that have next to none."""
    if rows := [row for row, mass in enumerate(label_mass) if mass < LOW_LABEL_MASS]:
        named = ", ".join(map(str, rows[:_ROWS_NAMED])) + ", …" * (len(rows) > _ROWS_NAMED)
        mean = sum(label_mass[row] for row in rows) / len(rows)
        where = f"{of}{len(rows)} of {len(label_mass)} rows ({named})"
        warnings.warn(low_mass_message(mean, where), SemkernelWarning, stacklevel=stacklevel)


def low_mass_message(mean_label_mass: float, where: str) -> str:
    return (
        f"the model put only {100 * mean_label_mass:.1g}% of its probability on the labels in "
        f"{where}, so the result there says little; list them in the prompt, and end it where one "
        "should begin"
    )

"""Warning that a model put next to none of its probability on the labels."""

import warnings
from collections.abc import Sequence

from semkernel.errors import SemkernelWarning

LOW_LABEL_MASS = 0.001  # a mass of 1% can still classify well
_ROWS_NAMED = 10


def warn_of_low_mass(
    label_mass: Sequence[float], is_users_prompt: bool, stacklevel: int = 3, of: str = ""
) -> None:
    """Warns of the rows that have next to no label mass, and names the first few."""
    if rows := [row for row, mass in enumerate(label_mass) if mass < LOW_LABEL_MASS]:
        named = ", ".join(map(str, rows[:_ROWS_NAMED])) + ", …" * (len(rows) > _ROWS_NAMED)
        mean = sum(label_mass[row] for row in rows) / len(rows)
        where = f"{of}{len(rows)} of {len(label_mass)} rows ({named})"
        message = low_mass_message(mean, where, is_users_prompt)
        warnings.warn(message, SemkernelWarning, stacklevel=stacklevel)


def low_mass_message(mean_label_mass: float, where: str, is_users_prompt: bool) -> str:
    """Words the warning. Only a user who wrote the prompt is told to change it."""
    advice = "check that the labels suit those texts, or try a larger, instruction-tuned model"
    if is_users_prompt:
        advice = "list them in the prompt, and end it where one should begin"
    return (
        f"the model put only {100 * mean_label_mass:.1g}% of its probability on the labels in "
        f"{where}, so the result there says little; {advice}"
    )

"""What rows that a model has not trained on tell of it."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from semkernel._utils.arrays import Floats, Ints
from semkernel.calibration import Temperature
from semkernel.models.output_head import last_layer


def size_for(n_rows: int) -> int:
    """How many rows to hold out: a tenth, or up to a fifth to reach 100, and at most 1,000."""
    return min(max(n_rows // 10, 100), n_rows // 5, 1000)


def is_overconfident(probs: Floats, y: Ints) -> bool:
    """Whether confidence exceeds accuracy by a standard error."""
    excess = probs.max(1) - (probs.argmax(1) == y)
    return bool(excess.mean() > excess.std() / np.sqrt(len(y)))


def collapsed_to(probs: Floats, y: Ints) -> int | None:
    """The favourite class, if all others together are predicted under a fifth of their due."""
    predicted = probs.argmax(1)
    favourite = int(np.bincount(predicted).argmax())
    return favourite if 5 * (predicted != favourite).sum() < (y != favourite).sum() else None


def fit_temperature(probs: Floats, y: Ints) -> float:
    """Fits the temperature that calibrates these rows."""
    if len(y) < 50 or (probs.argmax(1) == y).all():
        # Without a confident mistake the fit sharpens without end. As in Laplace's rule, add one.
        typical = probs[probs.max(1).argsort()[len(y) // 2]]
        probs, y = np.vstack([probs, typical]), np.append(y, typical.argsort()[-2])
    return Temperature().fit(probs, y).temperature_


@torch.no_grad()
def fold_temperature(
    model: torch.nn.Module, temperature: float, logits: Callable[[], Tensor]
) -> bool:
    """Divides the last linear layer by a temperature, and tells whether the logits followed.

    If they did not, the layer is restored.
    """
    before = logits()
    layer = last_layer(model, before.shape[1])
    originals = {each: each.clone() for each in layer.parameters()} if layer else {}
    for parameter in originals:
        parameter.div_(temperature)
    # Loose enough for bfloat16.
    if (logits() * temperature - before).abs().max() <= 0.05 * before.abs().max():
        return True
    for parameter, original in originals.items():
        parameter.copy_(original)
    return False

"""What `Classifier.fit` learns from the probabilities of some texts."""

import hashlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from semkernel._utils.arrays import Floats, Ints
from semkernel.calibration import PriorCorrection, selection
from semkernel.calibration.probe import Probe
from semkernel.calibration.selection import Chain
from semkernel.errors import InputError


class Fit(NamedTuple):
    """The recipe that a fit chose, and its calibrators or its probe."""

    variant: int  # which recipe's probabilities were kept
    chains: list[Chain]
    probe: Probe | None = None


def digest(text: str) -> str:
    return hashlib.sha256(text.strip().encode(errors="replace")).hexdigest()[:12]


def without_answers(
    probs: Floats, shares: list[float] | None, multi_label: bool, has_open_prompt: bool
) -> list[Chain]:
    if has_open_prompt:
        # Two prompts' sum has much the same scale in every model. Both numbers were chosen on
        # the fitting rows of `python -m benchmarks.paper`.
        temperature = round(1.25 + 0.25 * math.log(probs.shape[1] / 2), 2)
        return [[PriorCorrection(class_shares=shares, temperature=temperature).fit(probs)]]
    if not multi_label:
        return [[PriorCorrection(class_shares=shares, rescale=True).fit(probs)]]
    assert shares is not None
    pairs = zip(shares, probs.T, strict=True)
    return [[PriorCorrection(class_shares=[1 - share, share]).fit(p)] for share, p in pairs]


def with_answers(variants: Floats, y: Ints, texts: Sequence[str], hidden: Floats | None) -> Fit:
    """Chooses one of `variants`, and its calibrators. `y` is `[N, L]` for several labels."""
    if y.ndim == 1:
        variant, chain, probe = selection.choose(variants, y, texts, hidden)
        return Fit(variant, [chain], probe)
    no_or_yes = np.stack([1 - variants[:1], variants[:1]], -1)
    chains = [selection.choose(no_or_yes[:, :, i], y[:, i], texts).chain for i in range(y.shape[1])]
    return Fit(0, chains)


def check_enough(n_texts: int) -> None:
    if n_texts < selection.MIN_ROWS:
        raise InputError(
            f"fit needs at least {selection.MIN_ROWS} different texts that the model can score, "
            f"got {n_texts}; 200 is a good number"
        )

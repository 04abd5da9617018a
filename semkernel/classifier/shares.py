"""A fit without answers, from how common each label is, if that is known."""

import math
from numbers import Real
from typing import Any

import numpy as np

from semkernel._utils.arrays import Floats
from semkernel.calibration import PriorCorrection
from semkernel.calibration.probe import Regression
from semkernel.calibration.selection import Chain
from semkernel.engine.correction import Correction
from semkernel.errors import InputError
from semkernel.scoring.labels import LabelSet

Shares = list[float | None]  # for each label; None where it is not known

# These were chosen with `python -m benchmarks.fits`.
_TOLERATED, _LIFT = 0.3, 0.62  # of the log of how far a label falls short: so much, and this share
_LEADS = 0.25, 0.6  # as one label takes this much of the others' due, the lift fades
_DOUBT = 8  # a few texts may lack a class by chance
_ROWS_TO_SMOOTH, _FEW_LABELS = 100, 8


def checked_shares(shares: Any, labels: LabelSet, multi_label: bool) -> Shares | None:
    """Reads `class_shares`, in any form that `fit` takes, as a share or None for each label."""
    n = len(labels.names)
    if isinstance(shares, str) and shares != "even":
        raise InputError(f"class_shares must be 'even' or give shares, got {shares!r}")
    if shares is None or isinstance(shares, str):
        if multi_label:
            raise InputError("with multi_label, fit needs answers or some labels' class_shares")
        return None if shares is None else [1 / n] * n
    if not hasattr(shares, "__iter__"):
        raise TypeError(f"class_shares must be 'even', a list or a mapping, got {shares!r}")
    if not _is_by_place(shares, labels):
        by_index = {labels.index(name): share for name, share in shares.items()}
        shares = [by_index.get(index) for index in range(n)]
    known = [share for share in shares if share is not None]
    if len(shares) != n or not known:
        raise InputError(
            f"class_shares must give shares by name, or one for each of {labels.names}"
        )
    if not all(
        isinstance(share, Real) and 0 < float(share) < (1 if multi_label else math.inf)
        for share in known
    ):
        raise InputError(f"class_shares must be numbers between 0 and 1, got {known}")
    if len(known) < n and not multi_label and sum(known) >= 1:
        raise InputError(
            f"class_shares of only some labels must add up to less than 1, got {known}"
        )
    return [None if share is None else float(share) for share in shares]


def with_shares(probs: Floats, shares: Shares, multi_label: bool, rescale: bool) -> Correction:
    """Takes out the bias toward some labels. Those without a share keep their proportions."""
    if multi_label:
        chains: list[Chain] = [
            [PriorCorrection(class_shares=[1 - share, share]).fit(p)] if share else []
            for share, p in zip(shares, probs.T, strict=True)
        ]
        return Correction(chains)
    full = np.array(shares, dtype=float)
    if (unknown := np.isnan(full)).any():
        mean = probs.mean(0)[unknown].clip(min=1e-12)
        full[unknown] = (1 - np.nansum(full)) * mean / mean.sum()
    given = None if len(set(full)) == 1 else full.tolist()
    return Correction([[PriorCorrection(class_shares=given, rescale=rescale).fit(probs)]])


def without_shares(probs: Floats, hidden: Floats | None) -> Correction:
    """Corrects only what holds for any mix of classes.

    A label that seldom gets any probability may be rare, or one that the model is loath to say, and
    nothing in the texts tells which. So only the starved ones are lifted, and only part of the way.
    """
    (n_rows, n_labels), mean = probs.shape, probs.mean(0).clip(min=1e-12)
    usual = (1 / n_labels) ** 0.75 * np.sort(mean)[(n_labels - 1) // 2] ** 0.25
    at_most = mean + probs.std(0) * _DOUBT / n_rows
    starvation = (np.log(usual / at_most) - _TOLERATED).clip(min=0)
    lead = (mean.max() - 1 / n_labels) / (1 - 1 / n_labels)
    # Of many labels, one can be most texts' answer and still lead by little.
    most = _LIFT * min(1, _FEW_LABELS / n_labels) ** 0.5
    lifted = mean * np.exp(np.interp(lead, _LEADS, [most, 0]) * starvation)
    prior = PriorCorrection(class_shares=(lifted / lifted.sum()).tolist()).fit(probs)
    if hidden is None or n_rows < _ROWS_TO_SMOOTH or n_labels > _FEW_LABELS:
        return Correction([[prior]])
    return Correction(
        [[prior]], Regression(probs, hidden).smoothing(prior.transform(probs).mean(0))
    )


def _is_by_place(shares: Any, labels: LabelSet) -> bool:
    """Whether the shares go by the labels' order, and not by name.

    A pandas Series goes by its index, unless that is the default one and holds no labels.
    """
    if type(getattr(shares, "index", None)).__name__ != "RangeIndex":
        return not hasattr(shares, "items")
    known = {*labels.names, *(getattr(each, "value", each) for each in labels.values)}
    return not all(n in known or str(n) in known for n in shares.index)

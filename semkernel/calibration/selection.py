"""Choosing among ways to score and to calibrate, by cross-validation."""

import copy
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax

from semkernel._utils import splits
from semkernel._utils.arrays import Floats, Ints
from semkernel._utils.progress import Progress, no_progress
from semkernel._utils.splits import Groups
from semkernel.calibration.base import Calibrator
from semkernel.calibration.per_class import Isotonic, Platt, PlattBinning
from semkernel.calibration.probe import Probe, Regression
from semkernel.calibration.scaling import Dirichlet, PriorCorrection, Temperature

MIN_ROWS = 2 * splits.N_FOLDS
_TEXTS_TO_CHOOSE_A_VARIANT = 100
_ROWS_PER_CLASS_FOR_CURVES = 200
_MOST_CLASSES_TO_MIX = 50  # mixing has a parameter for each pair of classes
_TRUSTS = np.linspace(0, 1, 500, endpoint=False)
# The prior: these odds that a fit adds nothing, and otherwise as if so many rows had gone against
# it. With less, fits on 10 to 50 rows harmed models that were right as they stood.
_ODDS_OF_NO_GAIN, _ROWS_AGAINST = 5, 3

Chain = list[Calibrator]  # applied in turn


class Choice(NamedTuple):
    """The variant that won the cross-validation, with its fitted calibrators or probe."""

    variant: int
    chain: Chain
    probe: Probe | None = None  # in place of the chain
    trust: float = 1.0  # the correction's share of the result; the rest is left as it was

    def apply(self, probs: Floats, hidden: Floats | None) -> Floats:
        """Corrects its variant's probabilities `[N, L]`."""
        if self.probe and hidden is not None:
            corrected = self.probe.transform(probs, hidden)
        else:
            corrected = apply_chain(self.chain, probs)
        return self.trust * corrected + (1 - self.trust) * probs


def fit_chain(chain: Chain, probs: Floats, y: Any) -> Chain:
    fitted = copy.deepcopy(chain)
    for calibrator in fitted:
        probs = calibrator.fit(probs, y).transform(probs)
    return fitted


def apply_chain(chain: Chain, probs: Floats) -> Floats:
    for calibrator in chain:
        probs = calibrator.transform(probs)
    return probs


def choose(
    variants: Floats,
    y: Ints,
    groups: Groups,
    hidden: Floats | None = None,
    step: Progress = no_progress,
) -> Choice:
    """Finds the best of `variants`, `[R, N, L]`, and fits the best calibrator to all of its rows.

    The first variant is how things stand without a fit. Given `hidden`, `[N, D]`, a probe competes
    with the calibrators. The winner is trusted as far as its held-out rows bear it out.
    """
    if (n_texts := len(set(groups))) < 2:
        return Choice(0, [])
    folds, wanted = list(splits.folds(y, groups)), np.eye(variants.shape[2])[y]

    def held_out(probs: Floats, chain: Chain) -> Floats:
        result = np.empty_like(probs)
        for fit, held in folds:
            result[held] = apply_chain(fit_chain(chain, probs[fit], y[fit]), probs[held])
        return result

    def best(candidates: Sequence[Floats]) -> int:
        return int(np.argmin([((each - wanted) ** 2).sum() for each in candidates]))

    # One after the other: few rows cannot tell every pairing apart.
    variant = 0
    if len(variants) > 1 and n_texts >= _TEXTS_TO_CHOOSE_A_VARIANT:
        variant = best([held_out(probs, [Dirichlet(penalty=None)]) for probs in variants])
    probs, chains = variants[variant], _candidates(*variants.shape[1:])
    found = [held_out(probs, chain) for chain in chains]
    step(1 if hidden is None else 0.2)
    if hidden is not None:
        regression = Regression(probs, hidden)
        validated = regression.validate(y, folds, lambda share: step(0.8 * share))
        found.append(validated.probs)
    winner = best(found)
    before, after = ((each * wanted).sum(1) for each in (probs, found[winner]))
    if not (trust := _trust(before, after, groups)):
        return Choice(0, [])
    if winner == len(chains):
        return Choice(variant, [], regression.probe(y, validated.blend), trust)
    return Choice(variant, fit_chain(chains[winner], probs, y), None, trust)


def _trust(before: Floats, after: Floats, groups: Groups) -> float:
    """Gives the posterior median of a correction's share, from what the true answers got.

    It is exactly 0 until the rows speak for the correction, and nears 1 only as they mount up. So
    a few easy rows never lead to certainty.
    """
    copies = Counter(groups)
    mixed = before + _TRUSTS[:, None] * (after - before)
    evidence = np.log(mixed.clip(min=1e-15)) @ [1 / copies[group] for group in groups]
    prior = (1 - _TRUSTS) ** _ROWS_AGAINST
    prior[0] = _ODDS_OF_NO_GAIN * prior[1:].sum()
    posterior = prior * softmax(evidence)
    return round(float(_TRUSTS[np.searchsorted(posterior.cumsum(), posterior.sum() / 2)]), 3)


def _candidates(n_rows: int, n_classes: int) -> list[Chain]:
    """Lists the chains of calibrators that so many rows and classes can support."""
    chains: list[Chain] = [[Dirichlet(penalty=None)], [PriorCorrection(), Temperature()]]
    if n_classes <= _MOST_CLASSES_TO_MIX:
        chains += [[Dirichlet(penalty=penalty)] for penalty in (100.0, 30.0, 10.0, 3.0)]
    if n_rows >= _ROWS_PER_CLASS_FOR_CURVES * n_classes:
        chains += [[Platt()], [PlattBinning()], [Isotonic()]]
    return chains

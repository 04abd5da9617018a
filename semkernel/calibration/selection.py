"""Choosing among ways to score and to calibrate, by cross-validation."""

import copy
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from semkernel._utils.arrays import Floats, Ints
from semkernel.calibration.base import Calibrator
from semkernel.calibration.per_class import Isotonic, Platt, PlattBinning
from semkernel.calibration.probe import Probe, Regression
from semkernel.calibration.scaling import Dirichlet, PriorCorrection, Temperature

MIN_ROWS = 10  # two for each fold
_FOLDS = 5
_ROWS_PER_CLASS_FOR_CURVES = 200
_MOST_CLASSES_TO_MIX = 100  # mixing has a parameter for each pair of classes

Chain = list[Calibrator]  # applied in turn


class Choice(NamedTuple):
    """The variant that won the cross-validation, with its fitted calibrators or probe."""

    variant: int
    chain: Chain
    probe: Probe | None = None  # in place of the chain


class Fold(NamedTuple):
    """The rows to fit on, and the rows held out."""

    fit: Ints  # row numbers
    held: Ints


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
    variants: Floats, y: Ints, groups: Sequence[Hashable], hidden: Floats | None = None
) -> Choice:
    """The best of `variants`, `[R, N, L]`, with the best calibrator fitted to all of its rows.

    Given `hidden`, `[N, D]`, a probe competes with the calibrators. Rows of one group, such as
    copies of a text, are never on both sides of a split.
    """
    splits, wanted = list(folds(y, groups)), np.eye(variants.shape[2])[y]

    def held_out_brier(probs: Floats, chain: Chain) -> float:
        fitted = ((fit_chain(chain, probs[fit], y[fit]), held) for fit, held in splits)
        return sum(((apply_chain(c, probs[held]) - wanted[held]) ** 2).sum() for c, held in fitted)

    # One after the other: few rows cannot tell every pairing apart.
    variant = int(
        np.argmin([held_out_brier(probs, [Dirichlet(penalty=None)]) for probs in variants])
    )
    probs = variants[variant]
    chains = _candidates(*probs.shape)
    errors = [held_out_brier(probs, chain) for chain in chains]
    if hidden is not None:
        regression = Regression(probs, hidden)
        brier, blend = regression.validate(y, splits)
        if brier < min(errors):
            return Choice(variant, [], regression.probe(y, blend))
    return Choice(variant, fit_chain(chains[np.argmin(errors)], probs, y))


def cross_fitted(
    variants: Floats, y: Ints, groups: Sequence[Hashable], hidden: Floats | None = None
) -> Floats:
    """Each row's probabilities from a choice that was made, and fitted, without it."""
    result = np.empty_like(variants[0])
    for fit, held in folds(y, groups):
        seen = None if hidden is None else hidden[fit]
        variant, chain, probe = choose(variants[:, fit], y[fit], [groups[i] for i in fit], seen)
        if probe and hidden is not None:
            result[held] = probe.transform(variants[variant, held], hidden[held])
        else:
            result[held] = apply_chain(chain, variants[variant, held])
    return result


def folds(y: Ints, groups: Sequence[Hashable]) -> Iterator[Fold]:
    """Groups are dealt out class by class. scikit-learn's splitters refuse rare classes."""
    class_of = dict(zip(groups, y, strict=True))
    distinct = list(class_of)
    if len(distinct) < 2:
        raise ValueError("cross-validation needs at least two different texts")
    shuffled = [distinct[i] for i in np.random.default_rng(0).permutation(len(distinct))]
    fold_of = {g: i % _FOLDS for i, g in enumerate(sorted(shuffled, key=class_of.__getitem__))}
    dealt = np.array([fold_of[group] for group in groups])
    for fold in np.unique(dealt):
        yield Fold(np.flatnonzero(dealt != fold), np.flatnonzero(dealt == fold))


def _candidates(n_rows: int, n_classes: int) -> list[Chain]:
    chains: list[Chain] = [[Dirichlet(penalty=None)], [PriorCorrection(), Temperature()]]
    if n_classes <= _MOST_CLASSES_TO_MIX:
        chains += [[Dirichlet(penalty=penalty)] for penalty in (100.0, 30.0, 10.0, 3.0)]
    if n_rows >= _ROWS_PER_CLASS_FOR_CURVES * n_classes:
        chains += [[Platt()], [PlattBinning()], [Isotonic()]]
    return chains

"""Maps from one score to one probability, fitted to outcomes of 0 or 1.

A curve is a dict: `slope` and `intercept` of a sigmoid, then `edges` and `values` of steps, or
either pair alone; or the points `x` and `y` of a polyline.
"""

from typing import Any

import numpy as np
from scipy.optimize import least_squares
from scipy.special import expit, logit
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LogisticRegression

from semkernel._utils import arrays
from semkernel._utils.arrays import Floats

Curve = dict[str, Any]

EPSILON = 1e-12  # scores are kept this far from 0 and 1
_PULL = 0.03  # toward the starting fit; too weak to matter unless the outcomes are separable


def apply(curve: Curve, scores: Floats) -> Floats:
    """Maps scores through a curve of any of the three kinds."""
    if "x" in curve:
        return np.interp(scores, curve["x"], curve["y"])
    if "slope" in curve:
        scores = expit(curve["slope"] * _log_odds(scores) + curve["intercept"])
    if "edges" in curve:
        scores = np.asarray(curve["values"])[arrays.bin_of(scores, curve["edges"])]
    return scores


def platt(scores: Floats, outcomes: Floats) -> Curve:
    """Fits a sigmoid to Platt's smoothed targets, which keep a missing class finite."""
    n_hits = outcomes.sum()
    targets = np.where(outcomes, (n_hits + 1) / (n_hits + 2), 1 / (len(outcomes) - n_hits + 2))
    model = LogisticRegression(C=1e6, tol=1e-8, max_iter=1000).fit(
        np.tile(_log_odds(scores), 2)[:, None],
        np.repeat([1, 0], len(scores)),
        sample_weight=np.concatenate([targets, 1 - targets]),
    )
    return {"slope": model.coef_.item(), "intercept": model.intercept_.item()}


def platt_binning(scores: Floats, outcomes: Floats, bins: int) -> Curve:
    """Fits a sigmoid by least squares, and then takes its mean within bins of equal mass."""
    start, log_odds = list(platt(scores, outcomes).values()), _log_odds(scores)

    def residuals(line: Floats) -> Floats:
        return np.append(expit(line[0] * log_odds + line[1]) - outcomes, _PULL * (line - start))

    slope, intercept = least_squares(residuals, start).x
    sigmoid = {"slope": slope, "intercept": intercept}
    scaled = apply(sigmoid, scores)
    return sigmoid | _steps(scaled, scaled, arrays.equal_mass_edges(scaled, bins))


def histogram(scores: Floats, outcomes: Floats, bins: int) -> Curve:
    return _steps(scores, outcomes, arrays.equal_mass_edges(scores, bins))


def equal_width_histogram(scores: Floats, outcomes: Floats, bins: int) -> Curve:
    """Fits PosCal's target: the mean outcome in bins of equal width; NaN in an empty one."""
    return _steps(scores, outcomes, arrays.equal_width_edges(bins))


def isotonic(scores: Floats, outcomes: Floats) -> Curve:
    model = IsotonicRegression().fit(scores, outcomes)
    return {"x": model.X_thresholds_, "y": model.y_thresholds_}


def _steps(scores: Floats, heights: Floats, edges: Floats) -> Curve:
    values = arrays.bin_means(heights, arrays.bin_of(scores, edges), len(edges) + 1)
    return {"edges": edges, "values": values}


def _log_odds(scores: Floats) -> Floats:
    return logit(scores.clip(EPSILON, 1 - EPSILON))

"""A linear probe: softmax regression on hidden states, around the zero-shot scores."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize, minimize_scalar
from scipy.special import log_softmax, softmax
from sklearn.preprocessing import StandardScaler
from sklearn.utils.extmath import randomized_svd

from semkernel._utils.arrays import Floats, Ints
from semkernel._utils.progress import Progress, no_progress
from semkernel.calibration.scaling import centred_logs

# On features whose rows have unit length, so that the same ones suit every model's width.
_PENALTIES = (1.0, 0.3, 0.1, 0.03, 0.01)
_MOST_COMPONENTS = 256  # up to this many rows nothing is lost; beyond, it bounds the fit's time
_SLACK = 0.25  # the most curvature that a row adds
_SEARCH = {"ftol": 1e-4, "maxcor": 5}
# For smoothing; chosen with `python -m benchmarks.fits`.
_MAIN_COMPONENTS, _FROM_STATES, _FROM_SCORES = 5, 0.5, 0.56
_LEAST_EXPLAINED = 0.55
_SHARPENING_RIDGE = 10.0  # on its log, so that a few rows cannot move it far


@dataclass(repr=False)
class Probe:
    """A fitted probe, which gives softmax(scale · log(probs) + hidden @ weights + biases)."""

    scale: float
    weights: Floats  # [D, L]
    biases: Floats  # [L]

    def transform(self, probs: Floats, hidden: Floats) -> Floats:
        return softmax(self.scale * centred_logs(probs) + hidden @ self.weights + self.biases, 1)

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"weights": self.weights.tolist(), "biases": self.biases.tolist()}

    def __repr__(self) -> str:
        return f"Probe(features={len(self.weights)})"


class Validated(NamedTuple):
    """The result of cross-validating a probe."""

    probs: Floats  # each row's, from the blend of the fits that did not see it
    blend: dict[float, float]  # what the fit at each penalty counts for


class _Coefficients(NamedTuple):
    scale: float
    biases: Floats
    weights: Floats  # [components, L]


class Regression:
    """Fits probes on any of some rows, whose features are prepared once and without answers."""

    def __init__(self, probs: Floats, hidden: Floats) -> None:
        logs, scaler = centred_logs(probs), StandardScaler()
        standard = scaler.fit_transform(hidden.astype(float))
        n_components = min(*standard.shape, _MOST_COMPONENTS)
        axes = randomized_svd(standard, n_components, random_state=0)[2].T / hidden.shape[1] ** 0.5
        self._features, self._to_features = standard @ axes, axes / scaler.scale_[:, None]
        self._mean_hidden, self._mean_logs = scaler.mean_, logs.mean(0)
        self._spread = max((logs - self._mean_logs).std(), 1e-6)
        self._scores = (logs - self._mean_logs) / self._spread

    def validate(
        self, y: Ints, folds: Sequence[tuple[Ints, Ints]], step: Progress = no_progress
    ) -> Validated:
        """Cross-validates each penalty, and blends them by how well each does.

        Few rows cannot single one out.
        """
        wanted = np.eye(self._scores.shape[1])[y]
        logits = np.empty((len(_PENALTIES), *wanted.shape))
        for fit, held in folds:
            logits[:, held] = [self._logits(each, held) for each in self._path(fit, y, _PENALTIES)]
            step(1 / len(folds))
        sharpening = np.array([_sharpening(each, wanted) for each in logits])
        errors = ((softmax(sharpening[:, None, None] * logits, -1) - wanted) ** 2).sum((1, 2))
        shares = softmax(-errors) * sharpening
        blend = dict(zip(_PENALTIES, shares, strict=True))
        return Validated(softmax(np.tensordot(shares, logits, 1), 1), blend)

    def probe(self, y: Ints, blend: Mapping[float, float]) -> Probe:
        """Fits every row at each penalty, and blends the fits."""
        fits = list(self._path(np.arange(len(y)), y, list(blend)))
        shares = list(blend.values())
        scale, biases, weights = (np.tensordot(shares, p, 1) for p in zip(*fits, strict=True))
        return self._in_own_coordinates(_Coefficients(float(scale), biases, weights))

    def smoothing(self, mean: Floats) -> Probe | None:
        """Fits a probe without answers, which draws each row's scores toward those of like rows.

        The states' main directions follow what the texts are about, and the scores' noise does
        not. The biases are set so that the rows' mean probabilities come to `mean`. There is
        no such probe if those directions tell little of the scores.
        """
        weights = np.zeros((self._features.shape[1], len(mean)))
        main = self._features[:, :_MAIN_COMPONENTS]
        slopes = np.linalg.lstsq(main, self._scores, None)[0]
        if (main @ slopes).var() < _LEAST_EXPLAINED:  # the scores' own variance is 1
            return None
        weights[:_MAIN_COMPONENTS] = _FROM_STATES * slopes
        found = _Coefficients(_FROM_SCORES * self._spread, np.log(mean), weights * self._spread)
        for _ in range(30):
            probs = softmax(self._logits(found, np.arange(len(main))), 1)
            found = found._replace(biases=found.biases + np.log(mean / probs.mean(0)))
        return self._in_own_coordinates(found)

    def _in_own_coordinates(self, found: _Coefficients) -> Probe:
        """Turns coefficients on the prepared features into a probe on raw scores and states."""
        scale, biases, weights = found.scale / self._spread, found.biases, found.weights
        # Rounded for the file's sake, and before the biases, which must cancel a large mean.
        weights = np.char.mod("%.5g", self._to_features @ weights).astype(float)
        biases = biases - scale * self._mean_logs - self._mean_hidden @ weights
        return Probe(float(scale), weights, biases)

    def _logits(self, at: _Coefficients, rows: Ints) -> Floats:
        return at.scale * self._scores[rows] + at.biases + self._features[rows] @ at.weights

    def _path(self, rows: Ints, y: Ints, penalties: Sequence[float]) -> Iterator[_Coefficients]:
        """Fits some rows at each penalty in turn, starting from the fit before."""
        # float32 halves the time of the products, which is nearly all that there is.
        scores, features = (
            each[rows].astype(np.float32) for each in (self._scores, self._features)
        )
        n, answers = scores.shape[1], (np.arange(len(rows)), y[rows])
        x = np.zeros(1 + n + features.shape[1] * n)
        # Each coefficient is measured in units of its curvature, or the search would crawl.
        data = np.hstack(
            [len(rows), np.full(n, len(rows) / n), ((features**2).sum(0) / n).repeat(n)]
        )

        def unpack(x: Floats) -> _Coefficients:
            return _Coefficients(float(x[0]), x[1 : 1 + n], x[1 + n :].reshape(-1, n))

        def loss(scaled: Floats, ridge: Floats, unit: Floats) -> tuple[float, Floats]:
            x = scaled * unit
            scale, biases, weights = unpack(x.astype(np.float32))
            logits = scale * scores + biases + features @ weights
            logits -= logits.max(1, keepdims=True)
            error = np.exp(logits)
            error /= (totals := error.sum(1, keepdims=True))
            error[answers] -= 1
            gradient = np.hstack(
                [(scores * error).sum(), error.sum(0), (features.T @ error).ravel()]
            )
            misfit = (np.log(totals[:, 0]) - logits[answers]).sum(dtype=float)
            return ridge @ x**2 / 2 + misfit, (gradient + ridge * x) * unit

        for penalty in penalties:
            # The scale and the biases are held as loosely as in `Dirichlet`.
            ridge = np.repeat([0.01, 0.5, penalty], [1, n, features.shape[1] * n])
            unit = (_SLACK * data + ridge) ** -0.5
            found = minimize(loss, x / unit, (ridge, unit), "L-BFGS-B", jac=True, options=_SEARCH)
            yield unpack(x := found.x * unit)


def _sharpening(logits: Floats, wanted: Floats) -> float:
    """Fits an inverse temperature, as the penalty that ranks best is seldom well calibrated."""

    def loss(log_factor: float) -> float:
        fit = (log_softmax(np.exp(log_factor) * logits, 1) * wanted).sum()
        return _SHARPENING_RIDGE * log_factor**2 / 2 - fit

    return float(np.exp(minimize_scalar(loss, bounds=(-3, 3)).x))

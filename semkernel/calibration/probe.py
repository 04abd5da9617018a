"""A linear probe: softmax regression on hidden states, around the zero-shot scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize, minimize_scalar
from scipy.special import log_softmax, softmax
from sklearn.preprocessing import StandardScaler
from sklearn.utils.extmath import randomized_svd

from semkernel._utils.arrays import Floats, Ints
from semkernel.calibration.scaling import centred_logs

# On features whose rows have unit length, so that the same ones suit every model's width.
_PENALTIES = (1.0, 0.3, 0.1, 0.03, 0.01)
_MOST_COMPONENTS = 256  # up to this many rows nothing is lost; beyond, it bounds the fit's time
_SHARPENING_RIDGE = 10.0  # on its log, so that a few rows cannot move it far


@dataclass(repr=False)
class Probe:
    """softmax(scale · log(probs) + hidden @ weights + biases)"""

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
    brier: float  # summed over the held-out rows
    blend: dict[float, float]  # what the fit at each penalty counts for


class _Coefficients(NamedTuple):
    scale: float
    biases: Floats
    weights: Floats  # [components, L]


class Regression:
    """Some rows, prepared once for fits on any of them. Preparing reads no answers."""

    def __init__(self, probs: Floats, hidden: Floats) -> None:
        logs, scaler = centred_logs(probs), StandardScaler()
        standard = scaler.fit_transform(hidden.astype(float))
        n_components = min(*standard.shape, _MOST_COMPONENTS)
        axes = randomized_svd(standard, n_components, random_state=0)[2].T / hidden.shape[1] ** 0.5
        self._features, self._to_features = standard @ axes, axes / scaler.scale_[:, None]
        self._mean_hidden, self._mean_logs = scaler.mean_, logs.mean(0)
        self._spread = max((logs - self._mean_logs).std(), 1e-6)
        self._scores = (logs - self._mean_logs) / self._spread

    def held_out(self, fit: Ints, held: Ints, y: Ints, penalty: float) -> Floats:
        """Logits for the rows `held`, from the rows `fit`."""
        return self._logits(self._solve(fit, y[fit], penalty), held)

    def validate(self, y: Ints, folds: Sequence[tuple[Ints, Ints]]) -> Validated:
        """Few rows cannot single out a penalty, so each counts by how well it does."""
        answers = np.concatenate([y[held] for _, held in folds])
        wanted = np.eye(self._scores.shape[1])[answers]
        logits = [np.vstack([self.held_out(*fold, y, p) for fold in folds]) for p in _PENALTIES]
        sharpening = np.array([_sharpening(each, wanted) for each in logits])
        probs = softmax(sharpening[:, None, None] * logits, -1)
        errors = ((probs - wanted) ** 2).sum((1, 2))
        blend = zip(_PENALTIES, softmax(-errors) * sharpening, strict=True)
        return Validated(errors.min(), dict(blend))

    def probe(self, y: Ints, blend: Mapping[float, float]) -> Probe:
        """Fitted on every row, and taken back to the hidden state's own coordinates."""
        fits = [self._solve(np.arange(len(y)), y, penalty) for penalty in blend]
        shares = list(blend.values())
        scale, biases, weights = (np.tensordot(shares, p, 1) for p in zip(*fits, strict=True))
        scale = scale / self._spread
        # Rounded for the file's sake, and before the biases, which must cancel a large mean.
        weights = np.char.mod("%.5g", self._to_features @ weights).astype(float)
        biases = biases - scale * self._mean_logs - self._mean_hidden @ weights
        return Probe(float(scale), weights, biases)

    def _logits(self, at: _Coefficients, rows: Ints) -> Floats:
        return at.scale * self._scores[rows] + at.biases + self._features[rows] @ at.weights

    def _solve(self, rows: Ints, y: Ints, penalty: float) -> _Coefficients:
        scores, features = self._scores[rows], self._features[rows]
        n = scores.shape[1]
        wanted = np.eye(n)[y]
        # The scale and the biases are held as loosely as in `Dirichlet`.
        ridge = np.repeat([0.01, 0.5, penalty], [1, n, features.shape[1] * n])

        def unpack(x: Floats) -> _Coefficients:
            return _Coefficients(float(x[0]), x[1 : 1 + n], x[1 + n :].reshape(-1, n))

        def loss(x: Floats) -> tuple[float, Floats]:
            predicted = log_softmax(self._logits(unpack(x), rows), 1)
            error = np.exp(predicted) - wanted
            gradient = np.hstack([(scores * error).sum(), error.sum(0), (features.T @ error).flat])
            return ridge @ x**2 / 2 - (predicted * wanted).sum(), gradient + ridge * x

        return unpack(minimize(loss, np.zeros(len(ridge)), jac=True, method="L-BFGS-B").x)


def _sharpening(logits: Floats, wanted: Floats) -> float:
    """The inverse temperature. The penalty that ranks best is seldom the one that calibrates."""

    def loss(log_factor: float) -> float:
        fit = (log_softmax(np.exp(log_factor) * logits, 1) * wanted).sum()
        return _SHARPENING_RIDGE * log_factor**2 / 2 - fit

    return float(np.exp(minimize_scalar(loss, bounds=(-3, 3)).x))

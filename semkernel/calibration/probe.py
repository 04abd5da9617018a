"""A linear probe: softmax regression on hidden states, around the zero-shot scores."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax
from sklearn.preprocessing import StandardScaler
from sklearn.utils.extmath import randomized_svd

from semkernel._utils.arrays import Floats, Ints
from semkernel.calibration.scaling import centred_logs

# On features whose rows have unit length, so that the same ones suit every model's width.
PENALTIES = (1.0, 0.3, 0.1, 0.03, 0.01)
_MOST_COMPONENTS = 256  # up to this many rows nothing is lost; beyond, it bounds the fit's time


@dataclass(repr=False)
class Probe:
    """softmax(scale · log(probs) + hidden @ weights + biases)"""

    scale: float
    weights: Floats  # [D, L]
    biases: Floats  # [L]
    penalty: float

    def transform(self, probs: Floats, hidden: Floats) -> Floats:
        return softmax(self.scale * centred_logs(probs) + hidden @ self.weights + self.biases, 1)

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"weights": self.weights.tolist(), "biases": self.biases.tolist()}

    @classmethod
    def from_dict(cls, saved: dict[str, Any], n_labels: int) -> "Probe":
        weights, biases = (np.array(saved[name], dtype=float) for name in ("weights", "biases"))
        if weights.shape[1:] != (n_labels,) or biases.shape != (n_labels,):
            raise ValueError(f"the probe is not for {n_labels} labels")
        if (
            not np.isfinite(scale := float(saved["scale"]))
            or not np.isfinite(weights + biases).all()
        ):
            raise ValueError("the probe holds something else than numbers")
        return cls(scale, weights, biases, saved["penalty"])

    def __repr__(self) -> str:
        return f"Probe(penalty={self.penalty})"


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
        """Probabilities for the rows `held`, from the rows `fit`."""
        return softmax(self._logits(self._solve(fit, y[fit], penalty), held), 1)

    def probe(self, y: Ints, penalty: float) -> Probe:
        """Fitted on every row, and taken back to the hidden state's own coordinates."""
        found = self._solve(np.arange(len(y)), y, penalty)
        scale = found.scale / self._spread
        # Rounded for the file's sake, and before the biases, which must cancel a large mean.
        weights = np.char.mod("%.5g", self._to_features @ found.weights).astype(float)
        biases = found.biases - scale * self._mean_logs - self._mean_hidden @ weights
        return Probe(scale, weights, biases, penalty)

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

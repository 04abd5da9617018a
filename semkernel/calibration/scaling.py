"""Calibrators that are linear in the log-probabilities."""

from typing import Any, Self

import numpy as np
from scipy.optimize import minimize, minimize_scalar
from scipy.special import log_softmax, softmax

from semkernel._utils.arrays import Floats, Ints, as_floats, checked_probs
from semkernel.calibration.base import Calibrator

_TEMPERATURES = (0.02, 1000.0)
_SMALLEST_SPREAD = 0.2  # rows that hardly differ must not have their noise magnified


class Temperature(Calibrator):
    """Divides the log-probabilities by the one number of greatest likelihood.

    Attributes:
        temperature_: that number, from 0.02 to 1,000. Above 1 it softens.

    Examples:
        >>> from semkernel.calibration import Temperature
        >>> probs, y = [0.99] * 4 + [0.01] * 4, [1, 1, 1, 0, 0, 0, 0, 1]  # 3 in 4 are right
        >>> round(Temperature().fit(probs, y).temperature_, 1)
        4.2
    """

    temperature_: float

    def _fit(self, probs: Floats, y: Ints) -> None:
        logs = _logs(probs)

        def loss(log_temperature: float) -> float:
            return -log_softmax(logs / np.exp(log_temperature), 1)[np.arange(len(y)), y].mean()

        self.temperature_ = float(np.exp(minimize_scalar(loss, bounds=np.log(_TEMPERATURES)).x))

    def _transform(self, probs: Floats) -> Floats:
        return softmax(_logs(probs) / self.temperature_, 1)


class Dirichlet(Calibrator):
    """A temperature, a bias for each class, and what each class says of the others.

    After Kull et al. (2019).

    Args:
        penalty: holds the last part toward zero, for few rows; `None` leaves that part out.

    Raises:
        ValueError: `penalty` is not positive.

    Examples:
        >>> from semkernel.calibration import Dirichlet
        >>> probs, y = [0.99] * 4 + [0.01] * 4, [1, 1, 1, 0, 0, 0, 0, 1]  # 3 in 4 are right
        >>> Dirichlet().fit(probs, y).transform([0.99]).round(2)
        array([0.75])
    """

    weights_: Floats
    biases_: Floats

    def __init__(self, *, penalty: float | None = 10.0) -> None:
        if penalty is not None and not 0 < penalty < np.inf:
            raise ValueError(f"penalty must be positive or None, got {penalty!r}")
        self.penalty = penalty

    def _fit(self, probs: Floats, y: Ints) -> None:
        n, logs = probs.shape[1], centred_logs(probs)
        mean = logs.mean(0)
        spread = max((logs - mean).std(), 1e-6)  # in these units one penalty suits every model
        features, wanted = (logs - mean) / spread, np.eye(n)[y]
        n_mixing = 0 if self.penalty is None else n * n
        ridge = np.repeat([0.01, 0.5, self.penalty or 0], [1, n, n_mixing])

        def unpack(x: Floats) -> tuple[Floats, Floats]:
            mixing = x[1 + n :].reshape(n, n) if n_mixing else 0
            return x[0] * np.eye(n) + mixing, x[1 : 1 + n]

        def loss(x: Floats) -> tuple[float, Floats]:
            weights, biases = unpack(x)
            predicted = log_softmax(features @ weights + biases, 1)
            error = np.exp(predicted) - wanted
            by_weight = features.T @ error
            gradient = np.hstack([by_weight.trace(), error.sum(0), by_weight.ravel()[:n_mixing]])
            return ridge @ x**2 / 2 - (predicted * wanted).sum(), gradient + ridge * x

        weights, biases = unpack(
            minimize(loss, np.zeros(len(ridge)), jac=True, method="L-BFGS-B").x
        )
        self.weights_ = weights / spread
        self.biases_ = biases - mean @ self.weights_

    def _transform(self, probs: Floats) -> Floats:
        return softmax(centred_logs(probs) @ self.weights_ + self.biases_, 1)


class PriorCorrection(Calibrator):
    """Takes out a bias toward some classes, with no answers (after Zhou et al., 2023).

    It divides by each class's mean probability, and multiplies by its share.

    Args:
        class_shares: `[L]`, how common each class is, in any unit. They are **even unless given**.
        rescale: also set a temperature, from how far the log-probabilities vary between rows.
            Little is sharpened, and much is softened.
        temperature: divides the log-probabilities; with `rescale`, it multiplies the one found.

    Raises:
        ValueError: a share or the temperature is not positive.

    Examples:
        >>> from semkernel.calibration import PriorCorrection
        >>> correction = PriorCorrection(class_shares=[1, 3]).fit([[0.9, 0.1], [0.7, 0.3]])
        >>> correction.transform([[0.8, 0.2]]).round(2)  # the mean row
        array([[0.25, 0.75]])
    """

    biases_: Floats
    temperature_: float

    def __init__(
        self, *, class_shares: Any = None, rescale: bool = False, temperature: float = 1.0
    ) -> None:
        if not 0 < temperature < np.inf:
            raise ValueError(f"temperature must be positive, got {temperature!r}")
        if class_shares is not None:
            shares = as_floats("class_shares", class_shares)
            if shares.ndim != 1 or not ((shares > 0) & (shares < np.inf)).all():
                raise ValueError(f"class_shares must be positive numbers, got {shares}")
        self.class_shares, self.rescale, self.temperature = class_shares, rescale, temperature

    def fit(self, probs: Any, y: Any = None) -> Self:
        """Learn the bias.

        Args:
            probs: `[N, L]`, or `[N]` for the second of two classes.
            y: ignored.

        Returns:
            The calibrator itself.

        Raises:
            ValueError: `probs` are not probabilities, or `class_shares` has another length.
        """
        probs = checked_probs(probs)
        return super().fit(probs, np.zeros(len(probs)))

    def _fit(self, probs: Floats, y: Ints) -> None:
        n = probs.shape[1]
        shares = np.ones(n) if self.class_shares is None else as_floats("shares", self.class_shares)
        if len(shares) != n:
            raise ValueError(f"class_shares has {len(shares)} classes, but probs has {n}")
        logs = centred_logs(probs)
        spread = max((logs - logs.mean(0)).std(), _SMALLEST_SPREAD)
        # Both numbers were chosen on the fitting rows of `python -m benchmarks.paper`.
        self.temperature_ = self.temperature * (0.9 * spread**0.6 if self.rescale else 1.0)
        self.biases_ = np.log(shares / shares.sum()) - _logs(probs.mean(0)) / self.temperature_

    def _transform(self, probs: Floats) -> Floats:
        return softmax(_logs(probs) / self.temperature_ + self.biases_, 1)


def _logs(probs: Floats) -> Floats:
    return np.log(probs.clip(min=1e-30))


def centred_logs(probs: Floats) -> Floats:
    """Gives the log-probabilities less each row's mean."""
    logs = np.log(probs.clip(min=1e-8))  # or one exact zero would outweigh every other row
    return logs - logs.mean(1, keepdims=True)

"""What calibrators share: checks on their input, and a form that JSON can hold."""

from abc import ABC, abstractmethod
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator

from semkernel._utils.arrays import Floats, Ints, checked_pair, checked_probs


class Calibrator(BaseEstimator, ABC):
    """The base of the calibrators, which are scikit-learn estimators.

    Options are the constructor's arguments, so `clone` and `set_params` work. What is fitted ends
    in an underscore.

    Attributes:
        n_classes_: L, once it is fitted.

    Examples:
        >>> from semkernel.calibration import Calibrator, Histogram
        >>> probs, y = [0.99] * 4 + [0.01] * 4, [1, 1, 1, 0, 0, 0, 0, 1]  # 3 in 4 are right
        >>> saved = Histogram().set_params(bins=2).fit(probs, y).to_dict()
        >>> Calibrator.from_dict(saved).transform([[0.99, 0.01]]).round(2)
        array([[0.75, 0.25]])
    """

    n_classes_: int

    def fit(self, probs: Any, y: Any) -> Self:
        """Learn from rows that the model was not trained on.

        Args:
            probs: `[N, L]`, or `[N]` for the second of two classes.
            y: `[N]` class numbers.

        Returns:
            The calibrator itself.

        Raises:
            ValueError: the shapes do not match, or a value is out of range.
        """
        probs, y = checked_pair(probs, y)
        self._fit(probs, y)
        self.n_classes_ = probs.shape[1]
        return self

    def transform(self, probs: Any) -> Floats:
        """Calibrate.

        Args:
            probs: `[N, L]`, or `[N]` for the second of two classes.

        Returns:
            Float64 probabilities in the shape of `probs`. Rows sum to 1.

        Raises:
            ValueError: it is not fitted, or `probs` are not probabilities of as many classes.
        """
        if not hasattr(self, "n_classes_"):
            raise ValueError(f"this {type(self).__name__} is not fitted: call fit first")
        checked = checked_probs(probs)
        if checked.shape[1] != self.n_classes_:
            raise ValueError(
                f"fitted on {self.n_classes_} classes, but probs has {checked.shape[1]}"
            )
        result = self._transform(checked)
        return result[:, 1] if np.ndim(probs) == 1 else result

    def set_params(self, **params: Any) -> Self:
        """As in scikit-learn, but the options are checked as the constructor checks them.

        Args:
            params: new values for some of the options.

        Returns:
            The calibrator itself.

        Raises:
            ValueError: an option is unknown or out of range.
        """
        type(self)(**{name: params.get(name, old) for name, old in self.get_params().items()})
        return super().set_params(**params)

    def to_dict(self) -> dict[str, Any]:
        """A form that JSON can hold.

        Returns:
            Its `kind`, its `options` and what is `fitted`.
        """
        fitted = {name: _plain(value) for name, value in vars(self).items() if name.endswith("_")}
        options = _plain(self.get_params())
        return {"kind": type(self).__name__, "options": options, "fitted": fitted}

    @staticmethod
    def from_dict(saved: dict[str, Any]) -> "Calibrator":
        """The inverse of `to_dict`.

        Args:
            saved: what `to_dict` returned.

        Returns:
            A calibrator of the saved kind, fitted if that one was.

        Raises:
            KeyError: the kind is unknown, or a part is missing.
        """
        kinds = {kind.__name__: kind for kind in _descendants(Calibrator)}
        calibrator: Calibrator = kinds[saved["kind"]](**saved["options"])
        calibrator.__dict__.update({k: v for k, v in saved["fitted"].items() if k.endswith("_")})
        return calibrator

    @abstractmethod
    def _fit(self, probs: Floats, y: Ints) -> None: ...

    @abstractmethod
    def _transform(self, probs: Floats) -> Floats: ...


def _descendants(kind: Any) -> list[Any]:
    return [each for child in kind.__subclasses__() for each in (child, *_descendants(child))]


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value

"""What calibrators share: checks on their input, and a form that JSON can hold."""

from abc import ABC, abstractmethod
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator

from semkernel._utils.arrays import Floats, Ints, checked_pair, checked_probs


class Calibrator(BaseEstimator, ABC):
    """Options are the constructor's arguments. What is fitted ends in an underscore."""

    n_classes_: int

    def fit(self, probs: Any, y: Any) -> Self:
        type(self)(
            **self.get_params()
        )  # the constructor checks the options, and set_params does not
        probs, y = checked_pair(probs, y)
        self._fit(probs, y)
        self.n_classes_ = probs.shape[1]
        return self

    def transform(self, probs: Any) -> Floats:
        """Calibrated probabilities, in the shape of `probs`."""
        if not hasattr(self, "n_classes_"):
            raise ValueError(f"this {type(self).__name__} is not fitted: call fit first")
        checked = checked_probs(probs)
        if checked.shape[1] != self.n_classes_:
            raise ValueError(
                f"fitted on {self.n_classes_} classes, but probs has {checked.shape[1]}"
            )
        result = self._transform(checked)
        return result[:, 1] if np.ndim(probs) == 1 else result

    def to_dict(self) -> dict[str, Any]:
        fitted = {name: _plain(value) for name, value in vars(self).items() if name.endswith("_")}
        options = _plain(self.get_params())
        return {"kind": type(self).__name__, "options": options, "fitted": fitted}

    @staticmethod
    def from_dict(saved: dict[str, Any]) -> "Calibrator":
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

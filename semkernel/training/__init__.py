"""Calibration as a training loss. Only the trainer needs the `train` extra."""

from typing import TYPE_CHECKING, Any

from semkernel.training.loss import CalibrationLoss

if TYPE_CHECKING:
    from semkernel.training.trainer import CalibratedTrainer

__all__ = ["CalibratedTrainer", "CalibrationLoss"]


def __getattr__(name: str) -> Any:
    if name != "CalibratedTrainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from semkernel._utils import extras

    extras.require("train", "CalibratedTrainer")
    from semkernel.training.trainer import CalibratedTrainer

    return CalibratedTrainer

"""Calibrators: `fit(probs, y)`, then `transform(probs)`, whose rows sum to 1."""

from semkernel.calibration.base import Calibrator
from semkernel.calibration.per_class import Histogram, Isotonic, Platt, PlattBinning
from semkernel.calibration.scaling import Dirichlet, PriorCorrection, Temperature

__all__ = [
    "Calibrator",
    "Dirichlet",
    "Histogram",
    "Isotonic",
    "Platt",
    "PlattBinning",
    "PriorCorrection",
    "Temperature",
]

"""Semantic Softmax as a fused kernel. Public names load on first use, and torch with them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from semkernel.errors import BackendError, InputError, SemkernelWarning, ServerError

if TYPE_CHECKING:
    from semkernel import calibration, metrics, reference
    from semkernel.classifier.core import Classifier
    from semkernel.classifier.explanation import Explanation
    from semkernel.classifier.report import FitReport
    from semkernel.engine.predictions import Predictions
    from semkernel.generation.fields import SemanticFieldsProcessor
    from semkernel.generation.monitor import SemanticMonitor, Trace
    from semkernel.generation.processor import SemanticLogitsProcessor
    from semkernel.generation.results import LabelResult
    from semkernel.head import SemanticSoftmax, Vote
    from semkernel.judge import Judge
    from semkernel.linear import LinearSemanticSoftmax
    from semkernel.ops import semantic_softmax
    from semkernel.training.distillation import DistilReport, distil

__version__ = "0.3.0"
__all__ = [
    "BackendError",
    "Classifier",
    "DistilReport",
    "Explanation",
    "FitReport",
    "InputError",
    "Judge",
    "LabelResult",
    "LinearSemanticSoftmax",
    "Predictions",
    "SemanticFieldsProcessor",
    "SemanticLogitsProcessor",
    "SemanticMonitor",
    "SemanticSoftmax",
    "SemkernelWarning",
    "ServerError",
    "Trace",
    "Vote",
    "calibration",
    "distil",
    "metrics",
    "reference",
    "semantic_softmax",
]

_SUBMODULES = {"calibration", "metrics", "ray", "reference", "sklearn", "training"}
_HOME_OF = {
    "Classifier": "classifier.core",
    "DistilReport": "training.distillation",
    "Explanation": "classifier.explanation",
    "FitReport": "classifier.report",
    "Judge": "judge",
    "LabelResult": "generation.results",
    "LinearSemanticSoftmax": "linear",
    "Predictions": "engine.predictions",
    "SemanticFieldsProcessor": "generation.fields",
    "SemanticLogitsProcessor": "generation.processor",
    "SemanticMonitor": "generation.monitor",
    "SemanticSoftmax": "head",
    "Trace": "generation.monitor",
    "Vote": "head",
    "distil": "training.distillation",
    "semantic_softmax": "ops",
}


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"{__name__}.{name}")
    if name not in _HOME_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"{__name__}.{_HOME_OF[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__

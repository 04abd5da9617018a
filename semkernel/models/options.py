"""The options that say how to run a model, which `Classifier` and `Judge` both take."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """Where and how a model runs. `Classifier` describes each option."""

    tokenizer: Any = None
    encoder: Any = None
    max_length: int | None = None
    backend: str = "auto"
    device: Any = None
    dtype: Any = None
    batch_size: int | None = None
    trust_remote_code: bool = False
    server: str | None = None
    server_model: str | None = None
    timeout: float = 120.0


MODEL_OPTIONS = inspect.signature(ModelOptions).parameters


def lists_model_options(function: _Function) -> _Function:
    """Makes `help` show a function's last parameter, `**options`, as the model's options."""
    *own, _ = inspect.signature(function).parameters.values()
    vars(function)["__signature__"] = inspect.Signature([*own, *MODEL_OPTIONS.values()])
    return function

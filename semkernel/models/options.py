"""The options that say how to run a model, which `Classifier` and `Judge` both take."""

import inspect
from collections.abc import Callable, Container, Iterable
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


def check_options(caller: str, given: Iterable[str], known: Container[str] = MODEL_OPTIONS) -> None:
    """Refuses an unknown keyword as Python does, but under the name that the user called."""
    if unknown := [name for name in given if name not in known]:
        raise TypeError(f"{caller}() got an unexpected keyword argument {unknown[0]!r}")


def lists_model_options(function: _Function) -> _Function:
    """Makes `help` show a function's last parameter, `**options`, as the model's options."""
    *own, _ = inspect.signature(function).parameters.values()
    vars(function)["__signature__"] = inspect.Signature([*own, *MODEL_OPTIONS.values()])
    return function

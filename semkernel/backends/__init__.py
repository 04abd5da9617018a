"""The four backends. Each is loaded, or built, on first use."""

import functools
from importlib import import_module
from importlib.util import find_spec

import torch

from semkernel.backends.base import Backend
from semkernel.errors import BackendError, InputError

NAMES = ("triton", "cuda", "cpu", "torch")


@functools.cache
def load(name: str, device: torch.device) -> Backend:
    """Import or build a backend for `device`, or raise the reason why not."""
    if name == "torch":
        return import_module("semkernel.backends.pytorch")
    if name != "triton" and device.type != name:
        raise InputError(f"backend={name!r} cannot take tensors on device {device}")
    if name == "triton" and find_spec("triton") is None:
        raise BackendError("Triton is not installed")
    try:
        backend: Backend = import_module(f"semkernel.backends.{name}").load(device)
    except (ImportError, OSError, AttributeError) as error:  # a broken install, or a missing symbol
        raise BackendError(f"the {name} backend cannot be loaded: {error}") from error
    return backend

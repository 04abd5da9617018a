"""Every public name of the package, and under each class its public methods and properties."""

import inspect
from importlib import import_module
from types import FunctionType

PARTS = ["", ".reference", ".metrics", ".calibration", ".training", ".sklearn", ".ray"]
MODULES = [import_module(f"semkernel{part}") for part in PARTS]
TORCH_HOOKS = {"extra_repr", "get_extra_state", "set_extra_state"}


def exported(module):
    """`__all__`, or without one the functions and classes that the module defines."""
    names = getattr(module, "__all__", None) or [
        name
        for name, value in vars(module).items()
        if not name.startswith("_") and getattr(value, "__module__", None) == module.__name__
    ]
    return {name: getattr(module, name) for name in names}


def members(kind):
    """A class's own, and those of our base classes that are not public themselves."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("semkernel")]
    bases = [base for base in ours if base is kind or base not in NAMES.values()]
    return [
        name
        for base in bases
        for name, value in vars(base).items()
        if (not name.startswith("_") or name == "__call__") and name not in TORCH_HOOKS
        if isinstance(value, FunctionType | classmethod | staticmethod | property)
    ]


NAMES = {
    f"{module.__name__}.{name}": value
    for module in MODULES
    for name, value in exported(module).items()
    if not inspect.ismodule(value)
}
MEMBERS = {
    f"{name}.{member}": getattr(kind, member)
    for name, kind in NAMES.items()
    if inspect.isclass(kind)
    for member in members(kind)
}

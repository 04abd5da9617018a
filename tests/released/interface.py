"""The names, arguments and flags that a program can depend on, in a form that JSON can hold."""

import inspect

import typer.main

from semkernel.cli.app import app
from tests.project.public import MODULES, exported


def parameters(function):
    """Each as it is written in a signature. `/` and `*` are left to the parameters' kinds."""
    return [
        [each.kind.name, str(each.replace(annotation=each.empty))]
        for each in inspect.signature(function).parameters.values()
    ]


def members(kind):
    """What semkernel, and not a library's base class, gives a class."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("semkernel")]
    names = {name for base in ours for name in vars(base)}
    return sorted(n for n in names if not n.startswith("_") or n in ("__init__", "__call__"))


def python_interface():
    """Each name in the API reference, with its parameters."""
    found = {}
    for module in MODULES:
        for name, value in exported(module).items():
            described = parameters(value) if inspect.isfunction(value) else None
            found[f"{module.__name__}:{name}"] = described
            for member in members(value) if inspect.isclass(value) else ():
                attribute = getattr(value, member)
                described = parameters(attribute) if inspect.isroutine(attribute) else None
                found[f"{module.__name__}:{name}.{member}"] = described
    return found


def flags():
    """Each flag and argument of each command, with its default."""
    program = typer.main.get_command(app)
    return {
        f"{name} {flag}": "required" if option.required else str(option.default)
        for name, command in {"semkernel": program, **program.commands}.items()
        for option in command.params
        for flag in (*option.opts, *option.secondary_opts)
    }

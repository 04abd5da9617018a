"""`semkernel doctor`."""

from typing import Annotated

import typer

from semkernel.cli import terminal
from semkernel.errors import InputError


def doctor(
    build: Annotated[
        bool, typer.Option("--build", help="Only compile the kernels, as for a container image.")
    ] = False,
    arch: Annotated[
        list[str] | None, typer.Option(help="With --build: a GPU that is not here, such as 9.0.")
    ] = None,
    require: Annotated[
        list[str] | None, typer.Option(help="Fail unless this backend works.")
    ] = None,
) -> None:
    """Show versions, which backends work, and why the others do not."""
    from semkernel import backends
    from semkernel.backends.build import cache_folder
    from semkernel.cli import diagnosis

    if arch and not build:
        raise InputError("--arch goes with --build")
    if unknown := set(require or ()) - set(backends.NAMES):
        raise InputError(
            f"--require takes one of {', '.join(backends.NAMES)}, got {min(unknown)!r}"
        )
    terminal.show_table(None, [*diagnosis.versions().items(), ("cache", cache_folder())])
    print()
    if build:
        for name in diagnosis.build(arch or ()):
            print(f"built {name}")
        return
    findings = [diagnosis.examine(name) for name in backends.NAMES]
    terminal.show_table(
        ["backend", "status", ""],
        [(f.backend, f.status, " ".join(f.detail.split())) for f in findings],
    )
    needed = {"torch", *(require or ())}
    if any(f.status == "wrong" or (f.status != "works" and f.backend in needed) for f in findings):
        raise typer.Exit(1)

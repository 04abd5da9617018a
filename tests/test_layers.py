"""Imports point one way, and nothing heavy loads before it is needed."""

import ast
import subprocess
import sys

import pytest

from tests.conftest import ROOT

LAYERS = [
    "__main__",
    "cli",
    "ray",
    "files",
    "evaluation",
    "training",
    "classifier generation",
    "models",
    "scoring",
    "calibration metrics",
    "head",
    "ops",
    "backends",
    "reference",
    "_utils",
    "errors",
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names.split()}


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "semkernel":
            yield from node.module.split(".")[1:2] or [alias.name for alias in node.names]


def test_imports_point_down():
    package = ROOT / "semkernel"
    for path in set(package.rglob("*.py")) - {package / "__init__.py"}:
        own = path.relative_to(package).parts[0].removesuffix(".py")
        for other in set(imported_parts(path)) - {own}:
            assert DEPTH[other] > DEPTH[own], f"{path} imports {other}"


@pytest.mark.parametrize(
    ("program", "unwanted"),
    [
        ("import semkernel.cli.app", {"torch", "numpy", "transformers"}),
        ("import semkernel as sk; sk.SemanticSoftmax", {"transformers", "sklearn", "typer"}),
        ("import semkernel as sk; sk.metrics, sk.calibration", {"torch"}),
    ],
)
def test_heavy_modules_load_only_when_needed(program, unwanted):
    code = f"{program}; import sys; print(*sys.modules)"
    assert not unwanted & set(
        subprocess.check_output([sys.executable, "-c", code], text=True).split()
    )

"""Imports point one way, and nothing heavy loads before it is needed."""

import ast
import re
import subprocess
import sys
import tomllib
from collections import Counter
from importlib import metadata
from itertools import chain

import pytest

from tests.conftest import ROOT

PACKAGE = ROOT / "semkernel"
# Parts on one line do not import each other.
LAYERS = [
    "__main__",
    "cli",
    "ray serving sklearn",
    "files",
    "evaluation training",
    "classifier judge",
    "engine generation",
    "models",
    "scoring",
    "calibration metrics",
    "head linear",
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
        elif isinstance(node, ast.Import):
            yield from (a.name.split(".")[1] for a in node.names if a.name.startswith("semkernel."))
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            yield from re.findall(r"semkernel\.(\w+)", ast.unparse(node))


def test_imports_point_down():
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for other in set(imported_parts(path)) - {own}:
            assert DEPTH[other] > DEPTH[own], f"{path} imports {other}"


def test_no_two_classes_share_a_name():
    nodes = (
        node for path in PACKAGE.rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))
    )
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_every_library_that_is_imported_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [each for name, each in project["optional-dependencies"].items() if name != "dev"]
    declared = {re.match(r"[\w.-]+", each)[0] for each in chain(project["dependencies"], *extras)}
    text = "".join(path.read_text() for path in PACKAGE.rglob("*.py"))
    imported = set(re.findall(r"^ *(?:from (?=\S+ import)|import )(\w+)", text, re.MULTILINE))
    # `compression` is Python 3.14's own.
    distributions = metadata.packages_distributions()
    for module in imported - {"semkernel", "compression", *sys.stdlib_module_names}:
        assert declared & {each.lower().replace("_", "-") for each in distributions[module]}, module


def test_the_root_holds_only_what_a_user_imports():
    modules = {path.stem for path in PACKAGE.glob("*.py")} - {"__init__", "__main__"}
    assert modules == {
        *["errors", "head", "judge", "linear", "metrics", "ray", "reference", "sklearn"]
    }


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

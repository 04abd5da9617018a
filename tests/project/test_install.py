"""Installed outside the checkout, the package has its kernel and runs the README's example."""

import os
import platform
import shutil
import site
import subprocess
import sys

import pytest

from tests.conftest import ROOT, require_program
from tests.project.test_docs import examples

CHECK = """
import semkernel.evaluation.report, importlib.resources
assert "site-packages" in sk.__file__ and prepared.backend_in_use() == "cpu"
for name in ("py.typed", "evaluation/report.html", "csrc/cuda/binding.cu"):
    assert importlib.resources.files(sk).joinpath(name).is_file()
"""


@pytest.mark.slow
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_install(route, tmp_path, quick_build):
    require_program("git")
    environment = os.environ | quick_build | {"PYTHON": sys.executable}

    def run(*command):
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    skipped = shutil.ignore_patterns(".*", "__pycache__")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=skipped)
    if route == "wheel":
        run(source / "scripts/wheel", "--outdir", "dist")  # by way of the sdist
        [requirement] = tmp_path.glob("dist/*.whl")
        assert requirement.stem.endswith(platform.machine())
        environment["CXX"] = "no-such-compiler"
    else:
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
            run(*git, *step)
        requirement = f"git+{source.as_uri()}"

    # A new environment, which borrows this one's dependencies.
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    python = tmp_path / "env/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement)
    (next(tmp_path.glob("env/lib/*/site-packages")) / "more.pth").write_text(
        site.getsitepackages()[0]
    )

    kernel_example = next(
        code for _, code in examples(ROOT / "README.md") if "SemanticSoftmax" in code
    )
    run(python, "-c", kernel_example + CHECK)
    assert bool(list(tmp_path.glob("cache/semkernel/*.so"))) == (route == "git")
    assert "classify" in run(tmp_path / "env/bin/semkernel", "--help")

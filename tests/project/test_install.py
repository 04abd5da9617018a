"""Installed from a wheel or a git URL, the package runs the README's examples elsewhere."""

import os
import platform
import shlex
import shutil
import site
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.conftest import ROOT, require_program
from tests.project.test_docs import examples

CHECK = """
import importlib.resources
assert "site-packages" in sk.__file__ and prepared.backend_in_use() == "cpu"
sk.LinearSemanticSoftmax(embeddings, labels)(torch.ones(2))
sk.reference.semantic_softmax(logits, embeddings, labels)
for name in ("py.typed", "evaluation/report.html", "csrc/cuda/binding.cu"):
    assert importlib.resources.files(sk).joinpath(name).is_file()
"""


def files_of(name):
    """The top-level files and folders of an installed library, and of all that it requires."""
    library = metadata.distribution(name)
    found = {Path(library.locate_file(file.parts[0])) for file in library.files}
    for each in map(Requirement, library.requires or ()):
        if each.marker is None or each.marker.evaluate({"extra": ""}):
            found |= files_of(each.name)
    return {path for path in found if path.name not in ("..", "__pycache__")}


@pytest.mark.hub
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_install(route, tmp_path, quick_build):
    require_program("git")
    environment = os.environ | quick_build | {"PYTHON": sys.executable, "PYTHONPATH": ""}

    def run(*command):
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    skipped = shutil.ignore_patterns(".*", "__pycache__", "dist", "site")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=skipped)
    if route == "wheel":
        run(source / "scripts/wheel", "dist")
        [requirement] = tmp_path.glob("dist/*.whl")
        tag = requirement.stem.rpartition("-")[2].rpartition(".")[2]
        assert tag.startswith("manylinux")
        assert tag.endswith(platform.machine())
        assert f'"{tag}"' in run(source / ".venv/wheel/bin/auditwheel", "show", requirement)
        environment["CXX"] = "no-such-compiler"
    else:
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
            run(*git, *step)
        requirement = f"git+{source.as_uri()}"

    run(sys.executable, "-m", "venv", "--without-pip", "env")
    python, [libraries] = tmp_path / "env/bin/python", tmp_path.glob("env/lib/*/site-packages")
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement)
    shutil.rmtree(source)
    blocks = examples(ROOT / "README.md")
    code = [text for language, text in blocks if language == "python"]

    # The operator alone, as docs/install.md has it. Libraries are borrowed from this environment.
    for path in files_of("torch") | files_of("numpy") | files_of("ninja"):
        (libraries / path.name).symlink_to(path)
    if ninja := shutil.which("ninja", path=Path(sys.executable).parent):
        python.with_name("ninja").symlink_to(ninja)
    run(python, "-c", code[0] + CHECK)
    assert bool(list(tmp_path.glob("cache/semkernel/*.so"))) == (route == "git")

    (libraries / "more.pth").write_text(site.getsitepackages()[0])
    run(python, "-c", "".join(code) + "import semkernel.evaluation.report")
    assert "classify" in run(python.with_name("semkernel"), "--help")
    lines = "".join(text for _, text in blocks).replace("\\\n", "").splitlines()
    [command] = [line for line in lines if line.startswith("semkernel ")]
    assert "anger" in run(python.with_name("semkernel"), *shlex.split(command)[1:])

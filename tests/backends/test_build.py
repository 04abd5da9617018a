"""Building on first use, in real processes with a cache of their own."""

import os
import signal
import subprocess
import sys
import time

import pytest

pytestmark = pytest.mark.usefixtures("quick_compiler")
PROGRAM = """
import torch, semkernel as sk
prepared = sk.SemanticSoftmax(torch.eye(4), [0, 1])
assert prepared(torch.zeros(4)).tolist() == prepared(torch.ones(4)).tolist() == [0.5, 0.5]
print(prepared.backend_in_use())
"""


def start(cache, **environment):
    return subprocess.Popen(
        [sys.executable, "-W", "always::UserWarning", "-c", PROGRAM],
        env=os.environ | {"TORCH_EXTENSIONS_DIR": str(cache)} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def finish(process):
    output, errors = process.communicate(timeout=600)
    assert process.returncode == 0, errors
    return output.strip(), errors


@pytest.mark.parametrize(
    ("compiler", "cause"), [("no-such-compiler", "no C++ compiler"), ("false", "failed")]
)
def test_without_a_working_compiler_pytorch_takes_over_with_one_warning(tmp_path, compiler, cause):
    backend, errors = finish(start(tmp_path, CXX=compiler))
    assert backend == "torch"
    assert errors.count("SemkernelWarning") == 1
    assert cause in errors


def test_two_builds_at_once_after_a_killed_one(tmp_path):
    victim = start(tmp_path)
    while not list(tmp_path.rglob("build.ninja")):
        assert victim.poll() is None
        time.sleep(0.05)
    os.killpg(victim.pid, signal.SIGKILL)
    victim.communicate()

    rivals = [start(tmp_path), start(tmp_path)]
    assert [finish(process)[0] for process in rivals] == ["cpu", "cpu"]
    assert len(list(tmp_path.glob("semkernel/*.so"))) == 1
    assert finish(start(tmp_path, CXX="no-such-compiler"))[0] == "cpu"  # from the cache


def test_an_unwritable_cache_and_an_environment_that_is_not_activated(tmp_path):
    (tmp_path / "file").touch()  # not even root can make a folder in here
    assert finish(start(tmp_path / "file" / "cache", PATH=os.defpath))[0] == "cpu"

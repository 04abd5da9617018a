"""Building on first use, in real processes with a cache of their own."""

import os
import signal
import subprocess
import sys
import time

import pytest

pytestmark = pytest.mark.slow
PROGRAM = """
import torch, semkernel as sk
prepared = sk.SemanticSoftmax(torch.eye(4), [0, 1])
assert prepared(torch.zeros(4)).tolist() == prepared(torch.ones(4)).tolist() == [0.5, 0.5]
print(prepared.backend_in_use())
"""


def start(build, **environment):
    return subprocess.Popen(
        [sys.executable, "-W", "always::UserWarning", "-c", PROGRAM],
        env=os.environ | build | environment,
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
def test_without_a_working_compiler_pytorch_takes_over_with_one_warning(
    quick_build, compiler, cause
):
    backend, errors = finish(start(quick_build, CXX=compiler))
    assert backend == "torch"
    assert errors.count("SemkernelWarning") == 1
    assert cause in errors


def test_two_builds_at_once_after_a_killed_one(tmp_path, quick_build):
    victim = start(quick_build)
    while not list(tmp_path.rglob("build.ninja")):
        assert victim.poll() is None
        time.sleep(0.05)
    os.killpg(victim.pid, signal.SIGKILL)
    victim.communicate()

    rivals = [start(quick_build), start(quick_build)]
    for backend, errors in map(finish, rivals):
        assert (backend, errors.count("building the cpu kernel")) == ("cpu", 1)
    assert len(list(tmp_path.glob("cache/semkernel/*.so"))) == 1
    assert finish(start(quick_build, CXX="no-such-compiler")) == ("cpu", "")  # from the cache


def test_an_unwritable_cache_and_an_environment_that_is_not_activated(tmp_path, quick_build):
    (tmp_path / "cache").touch()  # not even root can make a folder in here
    assert finish(start(quick_build, PATH=os.defpath))[0] == "cpu"

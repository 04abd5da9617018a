"""The CUDA source on the host under sanitizers, and proof that they can see a fault."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from semkernel.backends.build import CSRC
from tests import emulator
from tests.conftest import require

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="compute-sanitizer does this"),
]
SUITE = [f"tests/equivalence/test_{name}.py" for name in ("values", "layout", "temperature")]
# A race shows on any schedule, so each path through the kernels need be taken only once.
EVERY_PATH = "test_label_counts or test_every_k or nobody_votes or without_voters"


def run_suite(sanitizer, selection, csrc=CSRC):
    require(emulator.AVAILABLE, "g++ on x86-64")
    runtimes = [f"lib{sanitizer[0]}san.so", "libstdc++.so"]  # it hooks C++ exceptions
    paths = [subprocess.getoutput(f"g++ -print-file-name={name}") for name in runtimes]
    require(Path(paths[0]).exists(), runtimes[0])
    environment = {
        "LD_PRELOAD": " ".join(paths),
        "ASAN_OPTIONS": "detect_leaks=0:redzone=512",
        "TSAN_OPTIONS": "halt_on_error=1:ignore_noninstrumented_modules=1",
        "OMP_NUM_THREADS": "1",
        "SEMKERNEL_TEST_TARGETS": "cuda",
        "SEMKERNEL_TEST_EMULATOR": str(emulator.build(sanitizer, csrc)),
    }
    inherited = {name: value for name, value in os.environ.items() if "XDIST" not in name}
    # ThreadSanitizer cannot start where addresses are randomised widely.
    launcher = ["setarch", "-R"] if subprocess.getstatusoutput("setarch -R true")[0] == 0 else []
    command = [*launcher, sys.executable, "-m", "pytest", "-qxs", *SUITE, "-k", selection]
    return subprocess.run(
        command, env=inherited | environment, capture_output=True, text=True, timeout=1800
    )


@pytest.mark.parametrize(
    ("sanitizer", "selection"),
    [("address", "cuda and not two_to_the_31"), ("thread", EVERY_PATH)],
    ids=["address", "thread"],
)
def test_the_kernels_are_clean(sanitizer, selection):
    result = run_suite(sanitizer, selection)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[:4000]


@pytest.mark.parametrize(
    ("sanitizer", "file", "removed", "report"),
    [
        ("thread", "kernels.cuh", "__syncthreads();", "data race"),
        ("address", "scan.cuh", "if (row >= problem.batch) return;", "heap-buffer-overflow"),
    ],
    ids=["barrier", "bounds check"],
)
def test_a_removed_safeguard_is_caught(sanitizer, file, removed, report, tmp_path):
    csrc = shutil.copytree(CSRC, tmp_path / "csrc")
    source = (csrc / "cuda" / file).read_text()
    assert source.count(removed) == 1
    (csrc / "cuda" / file).write_text(source.replace(removed, ""))
    # Rows of five logits keep a stray read inside the red zone. Further out it could land in any
    # block, and be reported as another fault or not at all.
    result = run_suite(sanitizer, "nobody_votes" if sanitizer == "address" else EVERY_PATH, csrc)
    assert result.returncode != 0
    assert report in result.stderr

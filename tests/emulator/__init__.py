"""Compiles csrc/cuda/ for the host, so that the real CUDA source runs without a GPU."""

import ctypes
import functools
import os
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path

from semkernel.backends import native
from semkernel.backends.build import CSRC, cache_folder
from semkernel.backends.cuda import CudaBackend
from tests.conftest import digest_of

HERE = Path(__file__).parent
AVAILABLE = platform.machine() == "x86_64" and bool(shutil.which("g++"))


class EmulatedCuda(CudaBackend):
    def _launcher(self, shape):
        launch = self.launch_on_stream(shape)
        return native.launcher(shape, lambda problem: launch(problem, 0))


def build(sanitizer=None, csrc=CSRC):
    """`sanitizer` is None, "address" or "thread"."""
    files = [csrc / "problem.h", *sorted((csrc / "cuda").iterdir()), *sorted(HERE.glob("*.*"))]
    library = cache_folder() / f"emulated-{sanitizer}-{digest_of(files)}.so"
    if library.exists():
        return library
    library.parent.mkdir(parents=True, exist_ok=True)
    compiler = ["g++", "-std=c++20", "-O1", "-g1", "-fPIC", "-fno-strict-aliasing", f"-I{HERE}"]
    inform = [f"-DWITH_{sanitizer.upper()}_SANITIZER"] if sanitizer else []
    instrument = [f"-fsanitize={sanitizer}"] if sanitizer else []
    with tempfile.TemporaryDirectory(prefix="build-", dir=library.parent) as folder:
        run = functools.partial(subprocess.run, cwd=folder, check=True)
        run([*compiler, *inform, "-O2", "-fcf-protection=none", "-c", HERE / "scheduler.cpp"])
        kernels = ["-xc++", csrc / "cuda" / "binding.cu"]
        run([*compiler, *instrument, "-shared", "scheduler.o", *kernels, "-o", "built.so"])
        Path(folder, "built.so").replace(library)
    return library


@functools.cache
def backend():
    library = os.environ.get("SEMKERNEL_TEST_EMULATOR") or build()
    # One multiprocessor, so that small shapes reach both the sparse and the crowded launches.
    return EmulatedCuda(ctypes.CDLL(str(library)), multiprocessors=1, use_pdl=False)

"""The native CPU kernel, from csrc/cpu/."""

import ctypes

import torch

from semkernel._utils.private.torch import parallel_for
from semkernel.backends import native
from semkernel.backends.base import Launcher, Shape
from semkernel.backends.build import CSRC, load_library

FLAGS = tuple((CSRC / "cpu" / "compile_flags.txt").read_text().split())
ISAS = ("portable", "avx2", "avx512", "neon")  # `Isa` in csrc/cpu/binding.cpp
MAX_VOCAB = 1 << 30  # token ids are int32

_ERRORS = {  # by `Status`, in csrc/cpu/solve.h
    1: (MemoryError, "the CPU kernel could not allocate its working memory"),
    2: (ValueError, "the table is damaged: label_ids has an id past the vocabulary"),
    3: (ValueError, "the table is damaged: tile_index has an index past its tiles"),
}


class CpuBackend:
    """Calls the C++ kernel for one instruction set, on torch's threads."""

    def __init__(self, library: ctypes.CDLL, isa: str) -> None:
        self.isa, self._isa_code = isa, ISAS.index(isa)
        self._solve, self._parallel_for = library.semkernel_solve, parallel_for()

    def unsupported_reason(self, shape: Shape) -> str | None:
        if shape.vocab > MAX_VOCAB:
            return f"takes at most {MAX_VOCAB} tokens, got {shape.vocab}"
        return None

    def launcher(self, shape: Shape) -> Launcher:
        return native.launcher(shape, self.solve)

    def solve(self, problem: bytes) -> None:
        n_threads = torch.get_num_threads()
        if status := self._solve(problem, self._isa_code, self._parallel_for, n_threads):
            raise error_for(status)


def error_for(status: int) -> Exception:
    kind, message = _ERRORS[status]
    return kind(message)


def library() -> ctypes.CDLL:
    return load_library("cpu", FLAGS)


def supported_isas(built: ctypes.CDLL) -> list[str]:
    """Names the instruction sets that this processor runs, the fastest last."""
    return [isa for code, isa in enumerate(ISAS) if built.semkernel_supports(code)]


def load(device: torch.device) -> CpuBackend:
    built = library()
    # Following torch on x86-64 makes ATEN_CPU_CAPABILITY choose the path here too.
    ruled_out = {"DEFAULT": ("avx2", "avx512"), "NO AVX": ("avx2", "avx512"), "AVX2": ("avx512",)}
    skipped = ruled_out.get(torch.backends.cpu.get_cpu_capability(), ())
    return CpuBackend(built, [isa for isa in supported_isas(built) if isa not in skipped][-1])

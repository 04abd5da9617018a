"""The native CPU kernel, from csrc/cpu/."""

import ctypes

import torch

from semkernel.backends.build import load_library
from semkernel.backends.native import NativeBackend, Problem

FLAGS = ("-std=c++20", "-O3", "-ffp-contract=fast", "-fvisibility=hidden")
MAX_VOCAB = 1 << 30  # token ids are int32, and `kNegligible` in csrc/cpu/scan.h assumes this


class CpuBackend(NativeBackend):
    def __init__(self, *, allow_avx2: bool) -> None:
        self.allow_avx2 = allow_avx2
        self._solve = load_library("cpu", FLAGS).semkernel_solve
        self._solve.argtypes = (ctypes.POINTER(Problem), ctypes.c_int, ctypes.c_bool)
        self._solve.restype = ctypes.c_bool

    def unsupported_reason(
        self, device: torch.device, vocab: int, k: int, n_labels: int
    ) -> str | None:
        return f"takes at most {MAX_VOCAB} tokens, got {vocab}" if vocab > MAX_VOCAB else None

    def solve(self, problem: Problem, device: torch.device) -> None:
        if not self._solve(problem, torch.get_num_threads(), self.allow_avx2):
            raise MemoryError("the CPU kernel could not allocate its working memory")


def load(device: torch.device) -> CpuBackend:
    # Following torch makes ATEN_CPU_CAPABILITY=default select the portable path here too.
    return CpuBackend(allow_avx2=torch.backends.cpu.get_cpu_capability().startswith("AVX"))

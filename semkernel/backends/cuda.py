"""The CUDA C++ kernels, from csrc/cuda/, built for the GPU in use."""

import ctypes

import torch

from semkernel._utils.private.torch import current_stream
from semkernel.backends.build import load_library
from semkernel.backends.native import NativeBackend, Problem
from semkernel.errors import BackendError

MAX_K = 2048  # `kMaxK` in csrc/cuda/plan.cuh
MAX_VOCAB = 1 << 24  # keeps every index within a row far from the end of an int32


def nvcc_flags(major: int, minor: int) -> tuple[str, ...]:
    return ("-std=c++20", "-O3", f"-gencode=arch=compute_{major}{minor},code=sm_{major}{minor}")


class CudaBackend(NativeBackend):
    def __init__(self, library: ctypes.CDLL, multiprocessors: int, use_pdl: bool) -> None:
        self._multiprocessors, self._use_pdl = multiprocessors, use_pdl
        self._scratch_bytes = library.semkernel_scratch_bytes
        self._scratch_bytes.argtypes = (ctypes.POINTER(Problem), ctypes.c_int)
        self._scratch_bytes.restype = ctypes.c_int64
        self._launch = library.semkernel_launch
        self._launch.argtypes = (
            ctypes.POINTER(Problem),
            ctypes.c_int,
            ctypes.c_bool,
            ctypes.c_void_p,
            ctypes.c_void_p,
        )
        self._launch.restype = ctypes.c_char_p

    def unsupported_reason(
        self, device: torch.device, vocab: int, k: int, n_labels: int
    ) -> str | None:
        if vocab > MAX_VOCAB:
            return f"takes at most {MAX_VOCAB} tokens, got {vocab}"
        if MAX_K < k < vocab:
            return f"takes k up to {MAX_K} or the whole vocabulary, got k={k}"
        return None

    def solve(self, problem: Problem, device: torch.device) -> None:
        with torch.cuda.device(device.index):
            self.launch(problem, device, current_stream(device))

    def launch(self, problem: Problem, device: torch.device, stream: int) -> None:
        # Scratch from torch's allocator belongs to this stream, and to a graph being captured.
        size = self._scratch_bytes(problem, self._multiprocessors)
        scratch = torch.empty(size, dtype=torch.uint8, device=device)
        error = self._launch(
            problem, self._multiprocessors, self._use_pdl, scratch.data_ptr(), stream
        )
        if error:
            raise BackendError(f"a CUDA kernel could not be launched: {error.decode()}")


def library_for(major: int, minor: int) -> ctypes.CDLL:
    if torch.version.cuda is None:
        raise BackendError("this build of torch is not for NVIDIA GPUs")
    return load_library("cuda", (), nvcc_flags(major, minor))


def load(device: torch.device) -> CudaBackend:
    gpu = torch.cuda.get_device_properties(device)
    library = library_for(gpu.major, gpu.minor)
    return CudaBackend(library, gpu.multi_processor_count, use_pdl=gpu.major >= 9)

"""The CUDA C++ kernels, from csrc/cuda/, built for the GPU in use."""

import ctypes
import functools
from collections.abc import Callable

import torch

from semkernel._utils.private.torch import current_stream
from semkernel.backends import native, sharing
from semkernel.backends.base import Launcher, Shape
from semkernel.backends.build import is_cached, load_library
from semkernel.errors import BackendError

MAX_K = 2048  # `kMaxK` in csrc/cuda/plan.cuh
MAX_VOCAB = 1 << 24  # keeps every index within a row far from the end of an int32


def nvcc_flags(major: int, minor: int) -> tuple[str, ...]:
    return ("-std=c++20", "-O3", f"-gencode=arch=compute_{major}{minor},code=sm_{major}{minor}")


class CudaBackend:
    """Launches the CUDA kernels on the current stream."""

    def __init__(self, library: ctypes.CDLL, multiprocessors: int, use_pdl: bool) -> None:
        self._multiprocessors, self._use_pdl = multiprocessors, use_pdl
        self._scratch_bytes = library.semkernel_scratch_bytes
        self._scratch_bytes.restype = ctypes.c_int64
        self._launch = library.semkernel_launch
        address = ctypes.c_void_p
        self._launch.argtypes = (ctypes.c_char_p, ctypes.c_int, ctypes.c_bool, address, address)
        self._launch.restype = ctypes.c_char_p

    def unsupported_reason(self, shape: Shape) -> str | None:
        if shape.vocab > MAX_VOCAB:
            return f"takes at most {MAX_VOCAB} tokens, got {shape.vocab}"
        if MAX_K < shape.k < shape.vocab:
            return f"takes k up to {MAX_K} or the whole vocabulary, got k={shape.k}"
        return None

    def launcher(self, shape: Shape) -> Launcher:
        return sharing.in_slices(shape, self._launcher)

    def _launcher(self, shape: Shape) -> Launcher:
        device, launch = shape.device, self.launch_on_stream(shape)

        def solve(problem: bytes) -> None:
            if torch.cuda.current_device() == device.index:
                return launch(problem, current_stream(device))
            with torch.cuda.device(device):
                return launch(problem, current_stream(device))

        return native.launcher(shape, solve)

    def launch_on_stream(self, shape: Shape) -> Callable[[bytes, int], None]:
        size = self._scratch_bytes(native.without_addresses(shape), self._multiprocessors)
        allocate = functools.partial(
            torch.empty_strided, (size,), (1,), dtype=torch.uint8, device=shape.device
        )

        def launch(problem: bytes, stream: int) -> None:
            # Scratch from torch's allocator belongs to this stream, and to a graph being captured.
            scratch = allocate()
            error = self._launch(
                problem, self._multiprocessors, self._use_pdl, scratch.data_ptr(), stream
            )
            if error:
                kind = torch.OutOfMemoryError if b"out of memory" in error else BackendError
                raise kind(f"a CUDA kernel could not be launched: {error.decode()}")

        return launch


def library_for(major: int, minor: int) -> ctypes.CDLL:
    if torch.version.cuda is None:
        raise BackendError("this build of torch is not for NVIDIA GPUs")
    return load_library("cuda", (), nvcc_flags(major, minor))


def is_built(device: torch.device) -> bool:
    return is_cached("cuda", nvcc_flags(*torch.cuda.get_device_capability(device)))


def load(device: torch.device) -> CudaBackend:
    gpu = torch.cuda.get_device_properties(device)
    library = library_for(gpu.major, gpu.minor)
    return CudaBackend(library, gpu.multi_processor_count, use_pdl=gpu.major >= 9)

"""The host's share of a GPU call, with no GPU: all of our code runs, and the launch is a no-op.

Triton compiles for a pretended H100, and the tensors stay on the CPU. What a launch costs in
Triton's launcher and in the driver is therefore left out, as is the CUDA allocator's extra time.
"""

import ctypes
import statistics
import timeit
from collections.abc import Callable
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import semkernel as sk
from benchmarks import machine
from semkernel import backends
from semkernel.backends import cuda, proof
from semkernel.backends.triton import TritonBackend, launch
from semkernel.backends.triton.plan import DeviceProperties
from semkernel.ops import validation

STREAM = 7


def pretend_to_have(arch: int, on_launch: Callable[..., None] = lambda *arguments: None) -> None:
    """For the rest of this process. `on_launch` gets what Triton's launcher would."""
    utils = SimpleNamespace(
        get_device_properties=lambda device: {"max_shared_mem": 227 << 10},
        load_binary=lambda name, binary, *others: (name, hash(binary), 0, 0, 1024),
        unload_module=lambda module: None,
    )
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: STREAM,
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
        launcher_cls=lambda source, metadata: on_launch,
        utils=utils,
    )
    triton.runtime.driver.set_active(driver)
    torch.cuda.current_device = lambda: None  # the index of the CPU
    launch.current_stream = cuda.current_stream = lambda device: STREAM

    # `dlerror` stands in for a C function that takes our arguments and reports no error.
    library = SimpleNamespace(
        semkernel_scratch_bytes=lambda *arguments: 1 << 14,
        semkernel_launch=ctypes.CDLL(None).dlerror,
    )
    pretended = {
        "triton": TritonBackend(DeviceProperties(multiprocessors=132, major=arch // 10)),
        "cuda": cuda.CudaBackend(library, multiprocessors=132, use_pdl=arch >= 90),
    }
    backends.load = lambda name, device: pretended[name]


def microseconds(backend: str) -> list[float]:
    logits, embeddings, ids = torch.randn(1, 151_936), torch.randn(151_936, 16), torch.arange(28)
    prepared = sk.SemanticSoftmax(embeddings, ids, backend=backend)
    calls = [
        lambda: prepared(logits),
        lambda: prepared.vote(logits),
        lambda: sk.semantic_softmax(logits, embeddings, ids, backend=backend),
    ]
    return [statistics.median(timeit.repeat(call, number=1000, repeat=101)) * 1e3 for call in calls]


if __name__ == "__main__":
    pretend_to_have(90)
    validation.can_read = lambda tensor: False  # as on a GPU
    proof.is_needed = proof._passes_trial = lambda *arguments: True
    rows = [[name, *(f"{us:.1f}" for us in microseconds(name))] for name in ("triton", "cuda")]
    print(machine.describe()["hardware"], "in µs at batch 1\n")
    print(machine.markdown_table(["", "prepared", "vote", "fused"], rows))

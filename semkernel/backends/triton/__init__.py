"""The Triton backend: `plan.py` chooses the kernels for a shape, and `launch.py` launches them.

By "the default sizes" the kernels' comments mean V 151,936, d 2,048, k 50 and 28 labels.
An argument of a kernel that is annotated `int` has 32 bits, so row strides are `tl.int64`.
"""

import functools
from typing import NamedTuple

import torch
import triton

from semkernel.backends import sharing
from semkernel.backends.base import Launcher, Shape
from semkernel.backends.triton import launch, plan, scan
from semkernel.backends.triton.plan import DeviceProperties

INTERPRETED = not isinstance(scan.scan_kernel, triton.JITFunction)


class TritonBackend(NamedTuple):
    """Launches the Triton kernels on one GPU."""

    gpu: DeviceProperties

    def unsupported_reason(self, shape: Shape) -> str | None:
        if shape.vocab > plan.MAX_VOCAB:
            return f"takes at most {plan.MAX_VOCAB} tokens, got {shape.vocab}"
        if shape.n_labels > plan.MAX_LABELS:
            return f"takes at most {plan.MAX_LABELS} labels, got {shape.n_labels}"
        max_k = min(plan.MAX_K, plan.MAX_K_TIMES_VOCAB >> (shape.vocab - 1).bit_length())
        if max_k < shape.k < shape.vocab:
            return f"takes k up to {max_k} or the whole vocabulary, got k={shape.k}"
        return None

    def launcher(self, shape: Shape) -> Launcher:
        return sharing.in_slices(shape, self._launcher)

    def _launcher(self, shape: Shape) -> Launcher:
        chosen = plan.make_plan(shape, self.gpu)
        if self.gpu.interpreted:
            return functools.partial(launch.interpret, shape, chosen)
        return launch.CompiledLauncher(shape, chosen)


def load(device: torch.device) -> TritonBackend:
    if INTERPRETED and device.type in ("cpu", "cuda"):
        return TritonBackend(DeviceProperties(multiprocessors=1, major=0, interpreted=True))
    if device.type != "cuda" or torch.version.hip:
        raise ValueError(
            "backend='triton' needs an NVIDIA GPU, or TRITON_INTERPRET=1 for the CPU; "
            f"got tensors on device {device}" + (" under ROCm" if torch.version.hip else "")
        )
    gpu = torch.cuda.get_device_properties(device)
    return TritonBackend(DeviceProperties(gpu.multi_processor_count, gpu.major))

"""The Triton backend: launching the kernels that `plan.py` chooses."""

import functools
import math
from collections.abc import Callable

import numpy as np
import torch
import triton
from torch import Tensor

from semkernel.backends.table import WeightTable
from semkernel.backends.triton import plan, scan
from semkernel.backends.triton.plan import Buffers, Card, Plan, Shape

INTERPRETED = not isinstance(scan.scan_kernel, triton.JITFunction)


def refusal(device: torch.device, vocab: int, k: int, n_labels: int) -> str | None:
    if device.type != "cuda" and not (device.type == "cpu" and INTERPRETED):
        return f"needs a GPU, or TRITON_INTERPRET=1 for the CPU; got tensors on device {device}"
    if vocab > plan.MAX_VOCAB:
        return f"takes at most {plan.MAX_VOCAB} tokens, got {vocab}"
    if n_labels > plan.MAX_LABELS:
        return f"takes at most {plan.MAX_LABELS} labels, got {n_labels}"
    max_k = min(plan.MAX_K, plan.MAX_K_TIMES_VOCAB >> (vocab - 1).bit_length())
    if max_k < k < vocab:
        return f"takes k up to {max_k} or the whole vocabulary, got k={k}"
    return None


def fused(
    logits: Tensor, embeddings: Tensor, label_ids: Tensor, k: int, tau: float, with_totals: bool
) -> tuple[Tensor, Tensor | None]:
    form = (with_totals, embeddings.dtype, embeddings.stride(0), embeddings.shape[1], tau)
    return _run(k, form, logits=logits, label_ids=label_ids, embeddings=embeddings)


def prepared(
    logits: Tensor, table: WeightTable, label_ids: Tensor, k: int, with_totals: bool
) -> tuple[Tensor, Tensor | None]:
    return _run(k, (with_totals,), logits=logits, label_ids=label_ids, **table._asdict())


def _run(k: int, form: tuple, **tensors: Tensor) -> tuple[Tensor, Tensor | None]:
    logits = tensors["logits"]
    shape = (*logits.shape, k, *tensors["label_ids"].shape, logits.dtype, logits.stride(0), *form)
    addresses = {name: tensor.data_ptr() for name, tensor in tensors.items()}
    alignment = tuple([address % 16 == 0 for address in addresses.values()])
    call = _call_for(shape, logits.device, alignment)
    if INTERPRETED:
        with np.errstate(all="ignore"):  # the kernels rely on infinities, as a GPU has them
            return call.through_triton(tensors)
    with torch.cuda.device(logits.device.index):
        return call.directly(addresses) if call.is_compiled else call.through_triton(tensors)


@functools.lru_cache(maxsize=256)
def _call_for(shape: tuple, device: torch.device, alignment: tuple[bool, ...]) -> "_Call":
    """The key holds all that Triton specialises a kernel on, which makes `directly` sound."""
    if INTERPRETED:
        card = Card(multiprocessors=1, overlap_launches=False, interpreted=True)
    else:
        gpu = torch.cuda.get_device_properties(device)
        card = Card(gpu.multi_processor_count, gpu.major >= 9 and torch.version.hip is None)
    return _Call(plan.make_plan(Shape(*shape), card), device)


class _Call:
    """Scratch comes from torch's allocator, so it belongs to the stream and to a captured graph."""

    def __init__(self, chosen: Plan, device: torch.device) -> None:
        self._plan, self._device = chosen, device
        self._compiled: list[Callable[..., None]] = []
        self._offsets, self._scratch_bytes = {}, 0
        for name, (size, dtype) in chosen.scratch.items():
            self._offsets[name] = self._scratch_bytes
            self._scratch_bytes += triton.cdiv(math.prod(size) * dtype.itemsize, 128) * 128

    @property
    def is_compiled(self) -> bool:
        return bool(self._compiled)

    def through_triton(self, tensors: dict[str, Tensor]) -> tuple[Tensor, Tensor | None]:
        tensors |= self._allocate(self._plan.results | self._plan.scratch)
        compiled = []
        for launch in self._plan.launches:
            grid = (launch.n_programs, 1, 1)
            kernel = launch.kernel[grid](*launch.arguments(tensors), **launch.options)
            if not INTERPRETED:
                compiled.append(kernel[grid])
        self._compiled = compiled
        return tensors["probs"], tensors.get("totals")

    def directly(self, addresses: dict[str, int]) -> tuple[Tensor, Tensor | None]:
        """Skips Triton's look-ups, which take longer than these kernels run."""
        results = self._allocate(self._plan.results)
        scratch = torch.empty(self._scratch_bytes, dtype=torch.uint8, device=self._device)
        base, stream = scratch.data_ptr(), torch._C._cuda_getCurrentRawStream(self._device.index)
        addresses |= {name: base + offset for name, offset in self._offsets.items()}
        addresses |= {name: tensor.data_ptr() for name, tensor in results.items()}
        for launch, kernel in zip(self._plan.launches, self._compiled, strict=True):
            kernel(*launch.arguments(addresses), stream=stream)
        return results["probs"], results.get("totals")

    def _allocate(self, buffers: Buffers) -> dict[str, Tensor]:
        return {
            name: torch.empty(size, dtype=dtype, device=self._device)
            for name, (size, dtype) in buffers.items()
        }

"""The Triton backend: launching the kernels that `plan.py` chooses.

By "the default sizes" the kernels' comments mean V 151,936, d 2,048, k 50 and 28 labels.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from semkernel._utils.private.torch import current_stream
from semkernel.backends.base import Cosines, Result, Table
from semkernel.backends.triton import plan, scan
from semkernel.backends.triton.plan import Buffers, DeviceProperties, Plan, Shape

INTERPRETED = not isinstance(scan.scan_kernel, triton.JITFunction)


def unsupported_reason(device: torch.device, vocab: int, k: int, n_labels: int) -> str | None:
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


def fused(logits: Tensor, cosines: Cosines, label_ids: Tensor, k: int, with_totals: bool) -> Result:
    embeddings = cosines.embeddings
    shape = _shape_of(
        logits,
        label_ids,
        k=k,
        with_totals=with_totals,
        embeddings_dtype=embeddings.dtype,
        embeddings_stride=embeddings.stride(0),
        dim=embeddings.shape[1],
        tau=cosines.tau,
    )
    return _run(shape, logits=logits, label_ids=label_ids, embeddings=embeddings)


def prepared(logits: Tensor, table: Table, label_ids: Tensor, k: int, with_totals: bool) -> Result:
    return _run(
        _shape_of(logits, label_ids, k=k, with_totals=with_totals),
        logits=logits,
        label_ids=label_ids,
        log_peak=table.log_peak,
        tile_index=table.tile_index,
        tiles=table.tiles,
    )


def _shape_of(logits: Tensor, label_ids: Tensor, **others: Any) -> Shape:
    (batch, vocab), (n_labels, ids_per_label) = logits.shape, label_ids.shape
    return Shape(
        batch=batch,
        vocab=vocab,
        n_labels=n_labels,
        ids_per_label=ids_per_label,
        logits_dtype=logits.dtype,
        logits_stride=logits.stride(0),
        **others,
    )


def _run(shape: Shape, **tensors: Tensor) -> Result:
    logits = tensors["logits"]
    addresses = {name: tensor.data_ptr() for name, tensor in tensors.items()}
    # Triton compiles another kernel for a pointer that is not aligned to 16 bytes.
    alignment = tuple([address % 16 == 0 for address in addresses.values()])
    call = _call_for(shape, logits.device, alignment)
    if INTERPRETED:
        with np.errstate(all="ignore"):  # the kernels rely on infinities, as a GPU has them
            return call.through_triton(tensors)
    with torch.cuda.device(logits.device.index):
        return call.directly(addresses) if call.is_compiled else call.through_triton(tensors)


@functools.lru_cache(maxsize=256)
def _call_for(shape: Shape, device: torch.device, alignment: tuple[bool, ...]) -> "_Call":
    """The key holds all that Triton specialises a kernel on, which makes `directly` sound."""
    if INTERPRETED:
        gpu = DeviceProperties(multiprocessors=1, use_pdl=False, interpreted=True)
    else:
        found = torch.cuda.get_device_properties(device)
        use_pdl = found.major >= 9 and torch.version.hip is None
        gpu = DeviceProperties(multiprocessors=found.multi_processor_count, use_pdl=use_pdl)
    return _Call(plan.make_plan(shape, gpu), device)


class _Call:
    """Scratch comes from torch's allocator, so it belongs to the stream and to a captured graph."""

    def __init__(self, chosen: Plan, device: torch.device) -> None:
        self._plan, self._device = chosen, device
        self._compiled: list[Callable[..., None]] = []
        # One allocation serves all the scratch buffers, each from the start of a cache line.
        self._offsets, self._scratch_bytes = {}, 0
        for name, (size, dtype) in chosen.scratch.items():
            self._offsets[name] = self._scratch_bytes
            self._scratch_bytes += triton.cdiv(math.prod(size) * dtype.itemsize, 128) * 128

    @property
    def is_compiled(self) -> bool:
        return bool(self._compiled)

    def through_triton(self, tensors: dict[str, Tensor]) -> Result:
        tensors |= self._allocate(self._plan.results | self._plan.scratch)
        compiled = []
        for launch in self._plan.launches:
            grid = (launch.n_programs, 1, 1)
            kernel = launch.kernel[grid](*launch.arguments(tensors), **launch.options)
            if not INTERPRETED:
                compiled.append(kernel[grid])
        self._compiled = compiled
        return Result(tensors["probs"], tensors.get("totals"))

    def directly(self, addresses: dict[str, int]) -> Result:
        """Skips Triton's look-ups, which take longer than these kernels run."""
        results = self._allocate(self._plan.results)
        scratch = torch.empty(self._scratch_bytes, dtype=torch.uint8, device=self._device)
        base, stream = scratch.data_ptr(), current_stream(self._device)
        addresses |= {name: base + offset for name, offset in self._offsets.items()}
        addresses |= {name: tensor.data_ptr() for name, tensor in results.items()}
        for launch, kernel in zip(self._plan.launches, self._compiled, strict=True):
            kernel(*launch.arguments(addresses), stream=stream)
        return Result(results["probs"], results.get("totals"))

    def _allocate(self, buffers: Buffers) -> dict[str, Tensor]:
        return {
            name: torch.empty(size, dtype=dtype, device=self._device)
            for name, (size, dtype) in buffers.items()
        }

"""The Triton backend: launching the kernels that `plan.py` chooses."""

import contextlib
import functools
from collections.abc import Callable

import numpy as np
import torch
import triton
from torch import Tensor

from semkernel.backends.table import WeightTable
from semkernel.backends.triton import plan, scan
from semkernel.backends.triton.plan import Card, Launch, Shape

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


def fused(logits: Tensor, embeddings: Tensor, label_ids: Tensor, k: int, tau: float, with_totals: bool) -> tuple[Tensor, Tensor | None]:
    form = (with_totals, embeddings.dtype, embeddings.stride(0), embeddings.shape[1], tau)
    return _run(k, form, logits=logits, label_ids=label_ids, embeddings=embeddings)


def prepared(
    logits: Tensor, table: WeightTable, label_ids: Tensor, k: int, with_totals: bool
) -> tuple[Tensor, Tensor | None]:
    return _run(k, (with_totals,), logits=logits, label_ids=label_ids, **table._asdict())


def _run(k: int, form: tuple, **tensors: Tensor) -> tuple[Tensor, Tensor | None]:
    logits = tensors["logits"]
    device = logits.device
    shape = (*logits.shape, k, *tensors["label_ids"].shape, logits.dtype, logits.stride(0), *form)
    alignment = tuple([tensor.data_ptr() % 16 == 0 for tensor in tensors.values()])
    buffers, launchers = _prepare(shape, device, alignment)
    # Scratch from torch's allocator belongs to this stream, and to a graph being captured.
    for name, (size, dtype) in buffers.items():
        tensors[name] = torch.empty(size, dtype=dtype, device=device)
    with _context(device):
        for launcher in launchers:
            launcher(tensors)
    return tensors["probs"], tensors.get("totals")


def _context(device: torch.device) -> contextlib.AbstractContextManager:
    if INTERPRETED:
        return np.errstate(all="ignore")  # the kernels rely on infinities, as a GPU has them
    return torch.cuda.device(device.index)


@functools.lru_cache(maxsize=256)
def _prepare(
    shape: tuple, device: torch.device, alignment: tuple[bool, ...]
) -> tuple[dict, list["_Launcher"]]:
    """The key holds all that Triton specialises a kernel on, which makes `_Launcher` sound."""
    if INTERPRETED:
        card = Card(multiprocessors=1, overlap_launches=False, interpreted=True)
    else:
        gpu = torch.cuda.get_device_properties(device)
        card = Card(gpu.multi_processor_count, gpu.major >= 9 and torch.version.hip is None)
        card = card._replace(overlap_launches=plan.TUNE.get("pdl", card.overlap_launches))
    chosen = plan.make_plan(Shape(*shape), card)
    return chosen.buffers, [_Launcher(launch) for launch in chosen.launches]


class _Launcher:
    """After the first call it skips Triton's look-up, which takes longer than these kernels run."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._compiled: Callable[..., None] | None = None

    def __call__(self, tensors: dict[str, Tensor]) -> None:
        launch = self._launch
        arguments = launch.arguments(tensors)
        if self._compiled:
            self._compiled(*arguments)
            return
        grid = (launch.n_programs, 1, 1)
        compiled = launch.kernel[grid](*arguments, **launch.options)
        if not INTERPRETED:
            self._compiled = compiled[grid]

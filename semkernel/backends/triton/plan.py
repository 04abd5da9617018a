"""Choosing the grid and block sizes for a call. It needs no GPU, so CI compiles the same.

Sizes marked "tuned" were chosen by timing on an H200, at commit fc6f5d8. The others follow from
the reason beside them.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
from triton import cdiv, next_power_of_2

from semkernel.backends.base import LABEL_TILE, count_tiles
from semkernel.backends.triton import kernels, scan

# Selection holds V / G maxima and then k * G logits in registers, at most 2^15 of either.
MAX_K = 2048
MAX_K_TIMES_VOCAB = 1 << 30
MAX_VOCAB = 1 << 22
MAX_LABELS = 4096  # a row's last program merges as many values in registers


class Buffer(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


Buffers = dict[str, Buffer]  # by the kernels' name for each; allocated for each call


class DeviceProperties(NamedTuple):
    multiprocessors: int
    use_pdl: bool  # programmatic dependent launch: Hopper and later
    interpreted: bool = False


class Shape(NamedTuple):
    batch: int
    vocab: int
    k: int
    n_labels: int
    ids_per_label: int
    logits_dtype: torch.dtype
    logits_stride: int
    with_totals: bool = False
    # The fused form only.
    embeddings_dtype: torch.dtype | None = None
    embeddings_stride: int = 0
    dim: int = 0
    tau: float = 0.0


class VoteBlocks(NamedTuple):
    tokens: int
    columns: int  # of the embeddings, in each step of the sweep
    warps: int


@dataclass
class Launch:
    kernel: triton.JITFunction
    n_programs: int
    settings: dict[str, Any]  # every argument that is not a tensor
    options: dict[str, Any]

    def arguments(self, tensors: Mapping[str, torch.Tensor | int]) -> tuple[Any, ...]:
        """Tensors, or their addresses, lead each signature; one that the call lacks is None."""
        names = self.kernel.arg_names[: -len(self.settings)]
        return (*map(tensors.get, names), *self.settings.values())


@dataclass
class Plan:
    results: Buffers
    scratch: Buffers
    launches: list[Launch]


def make_plan(shape: Shape, gpu: DeviceProperties) -> Plan:
    batch, vocab, n_labels = shape.batch, shape.vocab, shape.n_labels
    fused, every_token = shape.embeddings_dtype is not None, shape.k == vocab
    # Every k up to 16 shares one size of block.
    block_k = 16 if every_token else max(16, next_power_of_2(shape.k))
    group = _group_size(vocab, block_k)
    # Tuned: 16 KB of logits for each program, or less where that would leave the GPU idle, but
    # always 16 groups, so that their maxima fill a 32-byte sector.
    few_rows = batch * vocab < 8192 * gpu.multiprocessors
    chunk = max(2048 if few_rows else 16384 // shape.logits_dtype.itemsize, 16 * group)
    n_chunks = cdiv(vocab, chunk)
    n_groups = n_chunks * chunk // group
    vote_here = not fused and not every_token and n_labels <= LABEL_TILE

    results = {"probs": Buffer((batch, n_labels), torch.float32)}
    scratch = {
        "maxima": Buffer((batch, n_groups), shape.logits_dtype),
        "picks": Buffer((batch, kernels.HEADER.value + 2 * block_k), torch.int32),
    }
    if shape.with_totals:
        results["totals"] = Buffer((batch, 2), torch.float32)
        scratch["chunk_sums"] = Buffer((batch, 2 * n_chunks), torch.float32)
    common = shape._asdict() | {
        "maxima_stride": n_groups,
        "n_chunks": n_chunks,
        "GROUP": group,
        "CHUNK": chunk,
        "BLOCK_GROUPS": next_power_of_2(n_groups),
        "BLOCK_CHUNKS": max(32, next_power_of_2(n_chunks)),  # at least a warp's width
        "BLOCK_K": block_k,
        "EVERY_TOKEN": every_token,
        "VOTE_HERE": vote_here,
        "USE_PDL": gpu.use_pdl,
    }

    def launch(kernel: Any, n_programs: int, options: dict[str, Any], **settings: Any) -> Launch:
        settings = common | settings
        options["enable_fp_fusion"] = True
        if gpu.use_pdl:
            options["launch_pdl"] = True
        wanted = {name: settings[name] for name in kernel.arg_names if name in settings}
        return Launch(kernel, n_programs, wanted, options)

    # The values that a selecting program has in registers at once.
    held = max(next_power_of_2(n_groups), 0 if every_token else block_k * group)
    # Tuned. With more rows than the GPU runs at once, fewer warps each let more rows be resident.
    held_per_warp = 1024 if batch > gpu.multiprocessors else 512
    select_warps = min(max(held // held_per_warp, 4), 16)
    # Left to itself, ptxas spills a few bytes to reach a round number of registers. 128 is all
    # that 16 warps can have. This cap and the vote's come from its report, and are not timed.
    select_options = {"num_warps": select_warps, "num_stages": 1, "maxnreg": 128}
    launches = [
        # Tuned: four warps make 128 bytes of a full chunk for each thread.
        launch(scan.scan_kernel, batch * n_chunks, {"num_warps": 4}),
        launch(
            kernels.select_kernel,
            batch,
            select_options,
            THREADS=32 * select_warps,
        ),
    ]
    if vote_here:
        return Plan(results, scratch, launches)

    n_tiles = count_tiles(n_labels)
    block_labels = next_power_of_2(n_tiles) * LABEL_TILE
    # 64 parts are enough for each of the default k tokens to have its own.
    block_parts = min(64, MAX_LABELS // block_labels)
    blocks = _vote_blocks(shape, gpu, batch * n_tiles)
    # Tuned: three stages of software pipelining.
    vote_options = {"num_warps": blocks.warps, "num_stages": 3}
    if fused and blocks.tokens == 16:
        vote_options["maxnreg"] = 255  # the most that a thread can have
    # Four programs for each multiprocessor, so that one's loads hide behind another's work.
    parts_to_fill_gpu = cdiv(4 * gpu.multiprocessors, batch * n_tiles)
    n_parts = min(block_parts, cdiv(shape.k, blocks.tokens), parts_to_fill_gpu)
    scratch["partials"] = Buffer((batch * n_parts * n_tiles, LABEL_TILE + 1), torch.float32)
    launches.append(
        launch(
            kernels.vote_kernel,
            batch * n_parts * n_tiles,
            vote_options,
            n_parts=n_parts,
            DIM=shape.dim,
            BLOCK_DIM=blocks.columns,
            BLOCK_TOKENS=blocks.tokens,
            BLOCK_PARTS=block_parts,
            BLOCK_LABELS=block_labels,
            WIDEN=gpu.interpreted,
        )
    )
    return Plan(results, scratch, launches)


def _group_size(vocab: int, block_k: int) -> int:
    """Near sqrt(V / k), where the two stages of selection hold equally many values.

    At least 16, so that the maxima stay small beside the row.
    """
    ratio = max(1, next_power_of_2(vocab) // block_k)
    return max(16, next_power_of_2(math.isqrt(ratio)))


def _vote_blocks(shape: Shape, gpu: DeviceProperties, n_tasks: int) -> VoteBlocks:
    """Tuned. Few rows need many programs; many rows should reread the labels' rows less."""
    fused = shape.embeddings_dtype is not None
    tokens_per_multiprocessor = n_tasks * shape.k / gpu.multiprocessors
    if fused and tokens_per_multiprocessor <= 1:
        return VoteBlocks(tokens=1, columns=256, warps=8)
    if fused and tokens_per_multiprocessor <= 4:
        return VoteBlocks(tokens=1, columns=128, warps=4)
    if gpu.interpreted:  # its cost is by the operation, not by the element
        return VoteBlocks(tokens=256, columns=128, warps=4)
    crowded = n_tasks * cdiv(shape.k, 64) >= gpu.multiprocessors and shape.k > 16
    tokens = 64 if crowded or not fused else 16
    if shape.embeddings_dtype == torch.float32:  # three TF32 products leave few registers
        return VoteBlocks(tokens, columns=16 if crowded else 32, warps=4)
    return VoteBlocks(tokens, columns=64, warps=4)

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

from semkernel.backends import sharing
from semkernel.backends.base import LABEL_TILE, Shape, count_tiles
from semkernel.backends.triton import distinct, kernels, scan

# Selection holds V / G maxima and then k * G logits in registers, at most 2^15 of either.
MAX_K = 2048
MAX_K_TIMES_VOCAB = 1 << 30
MAX_VOCAB = 1 << 22
MAX_LABELS = 4096  # a row's last program merges as many values in registers
_MOST_SPLITS = 8  # of d; the table's kernel adds them up


class Buffer(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


Buffers = dict[str, Buffer]  # by the kernels' name for each; allocated for each call


class DeviceProperties(NamedTuple):
    multiprocessors: int
    major: int  # of the compute capability: 8 is Ampere, 9 Hopper and 10 Blackwell
    interpreted: bool = False

    @property
    def use_pdl(self) -> bool:
        """Whether it has programmatic dependent launch."""
        return self.major >= 9


class VoteBlocks(NamedTuple):
    tokens: int
    columns: int  # of the embeddings, in each step of the sweep
    warps: int


@dataclass
class Launch:
    """One kernel with its grid and its fixed arguments."""

    kernel: triton.JITFunction
    n_programs: int
    settings: dict[str, Any]  # the arguments that are the same at every call
    options: dict[str, Any]

    def arguments(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Lists the kernel's arguments in its order.

        `values` has the tensors and strides; one that it lacks is None.
        """
        return {name: self.settings.get(name, values.get(name)) for name in self.kernel.arg_names}


@dataclass
class Plan:
    """The kernels that one shape runs, in order, and their scratch buffers."""

    scratch: Buffers
    launches: list[Launch]


def make_plan(shape: Shape, gpu: DeviceProperties) -> Plan:
    """Chooses the kernels, block sizes and scratch buffers for a shape on this GPU."""
    planner = _Planner(shape, gpu)
    planner.scan_and_select()
    if planner.shares:
        planner.build_table()
    if not planner.vote_in_select:
        planner.vote()
    return planner.plan


class _Planner:
    def __init__(self, shape: Shape, gpu: DeviceProperties) -> None:
        self.shape, self.gpu, self.plan = shape, gpu, Plan({}, [])
        self.every_token, self.n_tiles = shape.k == shape.vocab, count_tiles(shape.n_labels)
        # In half types a row's own product was not slow even at batch 256: tensor cores do it.
        self.shares = sharing.shares_weights(
            shape, 1 if shape.embeddings_dtype == torch.float32 else 32
        )
        self.vote_in_select = not shape.is_fused and not self.every_token and self.n_tiles == 1
        # Every k up to 16 shares one size of block.
        self.block_k = 16 if self.every_token else max(16, next_power_of_2(shape.k))
        self.block_labels = next_power_of_2(self.n_tiles) * LABEL_TILE
        self.common = shape._asdict() | {
            "inverse_temperature": shape.inverse_temperature,
            "reach": shape.reach,
            "DIM": shape.dim,
            "BLOCK_K": self.block_k,
            "BLOCK_LABELS": self.block_labels,
            "EVERY_TOKEN": self.every_token,
            "WIDEN": gpu.interpreted,
            "USE_PDL": gpu.use_pdl,
        }

    def scan_and_select(self) -> None:
        shape, gpu, scratch = self.shape, self.gpu, self.plan.scratch
        batch, vocab, group = shape.batch, shape.vocab, _group_size(shape.vocab, self.block_k)
        # Tuned: 16 KB of logits for each program, or less where that would leave the GPU idle, but
        # always 16 groups, so that their maxima fill a 32-byte sector.
        few_rows = batch * vocab < 8192 * gpu.multiprocessors
        chunk = max(2048 if few_rows else 16384 // shape.logits_dtype.itemsize, 16 * group)
        n_chunks = cdiv(vocab, chunk)
        n_groups = n_chunks * chunk // group

        scratch["maxima"] = Buffer((batch, n_groups), shape.logits_dtype)
        scratch["picks"] = Buffer((batch, kernels.HEADER.value + 2 * self.block_k), torch.int32)
        if shape.with_totals:
            scratch["chunk_sums"] = Buffer((batch, 2 * n_chunks), torch.float32)
        if self.shares and not self.every_token:
            scratch["claims"] = Buffer((vocab + 1,), torch.int32)
            scratch["distinct"] = Buffer((sharing.most_distinct(shape),), torch.int32)
        self.common |= {"maxima_stride": n_groups, "n_chunks": n_chunks, "GROUP": group}

        # Tuned: four warps make 128 bytes of a full chunk for each thread.
        self._add(scan.scan_kernel, batch * n_chunks, {"num_warps": 4}, CHUNK=chunk)

        # The values that a selecting program has in registers at once.
        held = max(next_power_of_2(n_groups), 0 if self.every_token else self.block_k * group)
        # Tuned. With more rows than the GPU runs at once, fewer warps each let more be resident.
        held_per_warp = 1024 if batch > gpu.multiprocessors else 512
        warps = min(max(held // held_per_warp, 4), 16)
        self._add(
            kernels.select_kernel,
            batch,
            # Left to itself, ptxas spills a few bytes to reach a round number of registers. 128 is
            # all that 16 warps can have. The caps come from its report, and are not timed.
            {"num_warps": warps, "num_stages": 1, "maxnreg": 128},
            BLOCK_GROUPS=next_power_of_2(n_groups),
            BLOCK_CHUNKS=max(32, next_power_of_2(n_chunks)),  # at least a warp's width
            THREADS=32 * warps,
            VOTE_HERE=self.vote_in_select,
        )

    def build_table(self) -> None:
        """Adds the kernels that share weights among rows. None of their sizes has been timed."""
        shape, gpu = self.shape, self.gpu
        n_tokens, n_entries = sharing.most_distinct(shape), shape.n_labels * shape.ids_per_label
        # 64 tokens are the height of Hopper's matrix instruction.
        block_tokens, block_entries = 64, 32 if n_entries <= 32 else 64
        # Three TF32 products leave few registers.
        block_dim = 1024 // block_entries if shape.embeddings_dtype == torch.float32 else 64
        if gpu.interpreted:  # its cost is by the operation, not by the element
            block_tokens, block_entries, block_dim = 256, 128, 128
        span = cdiv(cdiv(shape.dim, _MOST_SPLITS), block_dim) * block_dim
        n_spans = cdiv(shape.dim, span)
        # d is split until whole blocks give each multiprocessor a task.
        split_below = gpu.multiprocessors * 64 * 32
        n_products = (n_tokens + 1) * (n_entries + 1)
        stored_tiles = 1 + n_tokens * self.n_tiles
        self.plan.scratch |= {
            "products": Buffer(
                (max(n_products, n_spans * min(n_products, split_below)),), torch.float32
            ),
            "log_peak": Buffer((shape.vocab,), torch.float32),
            "tile_index": Buffer((shape.vocab, self.n_tiles), torch.int32),
            "tiles": Buffer((stored_tiles, LABEL_TILE), torch.float32),
        }
        self.common |= {
            "stored_tiles": stored_tiles,
            "N_SPANS": n_spans,
            "SPLIT_BELOW": split_below,
        }
        self._add(
            distinct.dots_kernel,
            4 * gpu.multiprocessors + 1,  # odd, or half of them would get nothing but norms
            {"num_warps": 4, "num_stages": 3, "maxnreg": 255},
            n_entries=n_entries,
            SPAN=span,
            BLOCK_DIM=block_dim,
            BLOCK_TOKENS=block_tokens,
            BLOCK_ENTRIES=block_entries,
        )
        self._add(
            distinct.table_kernel,
            4 * gpu.multiprocessors,
            {"num_warps": 4 if self.block_labels <= 256 else 8, "maxnreg": 255},
            BLOCK_TOKENS=256 if gpu.interpreted else max(1, 256 // self.block_labels),
        )

    def vote(self) -> None:
        shape, n_tasks = self.shape, self.shape.batch * self.n_tiles
        multiplies = shape.is_fused and not self.shares
        # 64 parts are enough for each of the default k tokens to have its own.
        block_parts = min(64, MAX_LABELS // self.block_labels)
        blocks = _vote_blocks(shape, self.gpu, n_tasks, multiplies)
        # Tuned: three stages of software pipelining.
        options = {"num_warps": blocks.warps, "num_stages": 3}
        if not multiplies:
            options["maxnreg"] = 128  # as for `select_kernel`
        elif blocks.tokens > 1:
            options["maxnreg"] = 255  # the most that a thread can have
        # Four programs for each multiprocessor, so that one's loads hide behind another's work.
        parts_to_fill_gpu = cdiv(4 * self.gpu.multiprocessors, n_tasks)
        n_parts = min(block_parts, cdiv(shape.k, blocks.tokens), parts_to_fill_gpu)
        self.plan.scratch["partials"] = Buffer((n_tasks * n_parts, LABEL_TILE + 1), torch.float32)
        self._add(
            kernels.vote_kernel,
            n_tasks * n_parts,
            options,
            n_parts=n_parts,
            BLOCK_DIM=blocks.columns,
            BLOCK_TOKENS=blocks.tokens,
            BLOCK_PARTS=block_parts,
            **({} if multiplies else {"embeddings": None}),
        )

    def _add(self, kernel: Any, n_programs: int, options: dict[str, Any], **settings: Any) -> None:
        settings = self.common | settings
        options["enable_fp_fusion"] = True
        if self.gpu.use_pdl:
            options["launch_pdl"] = True
        wanted = {name: settings[name] for name in kernel.arg_names if name in settings}
        self.plan.launches.append(Launch(kernel, n_programs, wanted, options))


def _group_size(vocab: int, block_k: int) -> int:
    """Near sqrt(V / k), where the two stages of selection hold equally many values.

    At least 16, so that the maxima stay small beside the row.
    """
    ratio = max(1, next_power_of_2(vocab) // block_k)
    return max(16, next_power_of_2(math.isqrt(ratio)))


def _vote_blocks(shape: Shape, gpu: DeviceProperties, n_tasks: int, fused: bool) -> VoteBlocks:
    """Chooses the vote's block sizes, by values that were tuned on a GPU.

    Few rows need many programs; many rows should reread the labels' rows less.
    """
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
    # With 64 by 64, Blackwell's products spill.
    return VoteBlocks(tokens, columns=32 if tokens == 64 and gpu.major >= 10 else 64, warps=4)

"""Pass 1, the scan: the maximum of each group of GROUP neighbouring logits.

Bytes, for a row: all V logits are read, once, and V / GROUP maxima are written. Unless k is the
whole vocabulary, nothing else reads a whole row. The pass is bound by memory bandwidth, and at
large batches is most of the prepared form's time.

If the logsumexp is wanted, each chunk also leaves the (maximum, sum) pair of an online softmax.
With programmatic dependent launch (PDL), on Hopper and later, the next kernel is set up while
this one runs, and waits at `gdc_wait` for its stores.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

INF = tl.constexpr(float("inf"))
LOWEST = tl.constexpr(-3.4028234663852886e38)  # stands in for -inf where that would give NaN


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """Converts to float32; a bfloat16 by its bits, or the interpreter would garble subnormals."""
    if x.dtype == tl.bfloat16:
        wide = (x.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        wide = x.to(tl.float32)
    return wide


@triton.jit
def narrow(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The inverse of `widen`."""
    if tl.bfloat16 == DTYPE:
        short = (x.to(tl.int32, bitcast=True) >> 16).to(tl.int16).to(DTYPE, bitcast=True)
    else:
        short = x.to(DTYPE)
    return short


@triton.jit
def scan_kernel(
    logits: tl.tensor,
    maxima: tl.tensor,
    chunk_sums: tl.tensor,
    claims: tl.tensor,
    logits_stride: tl.int64,
    maxima_stride: int,
    vocab: int,
    n_chunks: int,
    inverse_temperature: float,
    GROUP: tl.constexpr,
    CHUNK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Reads the logits once, and keeps each group's maximum.

    There is one program for each chunk of a row. A NaN counts as +inf, which marks the row as
    broken.
    """
    if USE_PDL:
        # The logits come from the kernel before this one, which may still be running.
        gdc_wait()
        gdc_launch_dependents()
    # A flat grid, as only its first axis may pass 65,535; a 64-bit row, as B * V may pass 2^31.
    program = tl.program_id(0)
    row, chunk = (program // n_chunks).to(tl.int64), program % n_chunks
    groups = chunk * (CHUNK // GROUP) + tl.arange(0, CHUNK // GROUP)
    tokens = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]

    z = widen(tl.load(logits + row * logits_stride + tokens, tokens < vocab, -INF))
    # `tl.max` would drop a NaN.
    z = tl.where(z == z, z, INF)
    group_max = tl.max(z, 1)
    # A maximum is one of the logits, so it loses nothing in their type.
    tl.store(maxima + row * maxima_stride + groups, narrow(group_max, maxima.dtype.element_ty))

    if claims is not None:  # clearing them here saves a memset launch
        tl.store(claims + tokens, 0, tokens < tl.where(row == 0, vocab, 0))
        if program == 0:
            tl.store(claims + vocab, 0)

    if chunk_sums is not None:
        shift = tl.maximum(tl.max(group_max, 0), LOWEST)
        slot = chunk_sums + 2 * program.to(tl.int64)
        tl.store(slot, shift)
        tl.store(slot + 1, tl.sum(tl.exp((z - shift) * inverse_temperature)))


@triton.jit
def merge_chunk_sums(
    chunk_sums: tl.tensor,
    n_chunks: int,
    row_max: tl.tensor,
    inverse_temperature: float,
    BLOCK_CHUNKS: tl.constexpr,
) -> tl.tensor:
    """The row's logsumexp of (z - max z) / temperature."""
    chunks = tl.arange(0, BLOCK_CHUNKS)
    shifts = tl.load(chunk_sums + 2 * chunks, chunks < n_chunks, LOWEST)
    sums = tl.load(chunk_sums + 2 * chunks + 1, chunks < n_chunks, 0.0)
    gaps = (shifts - tl.maximum(row_max, LOWEST)) * inverse_temperature
    return tl.log(tl.sum(sums * tl.exp(gaps), 0))

"""The kernels that select and vote, put together from `select`, `vote` and `cosines`.

`select_kernel` finds each row's top k. With a prepared table of up to 32 labels it goes on to
vote, and is the last launch. Otherwise `vote_kernel` splits each row's tokens and labels over many
programs, as split-K does a matrix product, and the last program to arrive reduces them. For
the fused form with many rows, the two kernels of `distinct` come between them.

Bytes between the two, for a row: a 64-byte header, k token ids, and 33 floats for each program.
No floats are added atomically, so a call gives the same bits every time.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from semkernel.backends.triton.cosines import cosine_weights
from semkernel.backends.triton.distinct import claim
from semkernel.backends.triton.scan import INF, LOWEST, merge_chunk_sums, widen
from semkernel.backends.triton.select import is_in_top, scalar_range, select_tokens
from semkernel.backends.triton.vote import (
    LABEL_TILE,
    add_votes,
    gaps_below,
    table_weights,
    write_result,
)

# A row of the int32 `picks` is this header, then BLOCK_K tokens, then BLOCK_K groups.
N_TOKENS, ROW_MAX, LOG_SUM, ARRIVALS, HEADER = (tl.constexpr(i) for i in (0, 1, 2, 3, 16))


@triton.jit(do_not_specialize=["stored_tiles"])
def select_kernel(
    logits: tl.tensor,
    maxima: tl.tensor,
    chunk_sums: tl.tensor,
    picks: tl.tensor,
    claims: tl.tensor,
    distinct: tl.tensor,
    log_peak: tl.tensor,
    tile_index: tl.tensor,
    tiles: tl.tensor,
    label_ids: tl.tensor,
    probs: tl.tensor,
    totals: tl.tensor,
    logits_stride: tl.int64,
    maxima_stride: int,
    vocab: int,
    n_chunks: int,
    k: int,
    n_labels: int,
    ids_per_label: int,
    stored_tiles: int,
    inverse_temperature: float,
    reach: float,
    GROUP: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_CHUNKS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVERY_TOKEN: tl.constexpr,
    THREADS: tl.constexpr,
    VOTE_HERE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Finds each row's top tokens from its groups' maxima, with one program for each row."""
    if USE_PDL:
        gdc_wait()
        gdc_launch_dependents()
    row = tl.program_id(0).to(tl.int64)
    row_logits = logits + row * logits_stride
    picks += row * (HEADER + 2 * BLOCK_K)

    groups = scalar_range(BLOCK_GROUPS)
    group_max = tl.load(maxima + row * maxima_stride + groups, groups < maxima_stride, -INF)
    group_max = widen(group_max)
    row_max = tl.max(group_max, 0)
    log_sum = tl.zeros_like(row_max)
    if chunk_sums is not None:
        log_sum = merge_chunk_sums(
            chunk_sums + 2 * row * n_chunks, n_chunks, row_max, inverse_temperature, BLOCK_CHUNKS
        )

    kept = picks + HEADER
    # Up to 128 candidates are ranked by comparing all pairs, so selection may stop early.
    RANK_LATER: tl.constexpr = VOTE_HERE and BLOCK_K <= 128
    if EVERY_TOKEN:
        n_tokens = vocab
    else:
        n_tokens = select_tokens(
            row_logits, groups, group_max, row_max, kept + BLOCK_K, kept,
            vocab, k, BLOCK_K if RANK_LATER else k, reach, GROUP, BLOCK_K, THREADS,
        )  # fmt: skip
    # A row that is broken, or all -inf, has no voters.
    n_tokens = tl.where(tl.abs(row_max) < INF, n_tokens, 0)

    if VOTE_HERE:
        votes, shift = tl.zeros((LABEL_TILE,), tl.float32), tl.full((), LOWEST, tl.float32)
        for start in range(0, BLOCK_K, max(THREADS, 128)):
            slots = start + tl.arange(0, min(BLOCK_K, max(THREADS, 128)))
            listed = slots < n_tokens
            tokens = tl.load(kept + slots, listed, 0)
            z = widen(tl.load(row_logits + tokens, listed, -INF))
            log_scale, weights = table_weights(
                log_peak, tile_index, tiles, tokens, listed, 0, 1, stored_tiles
            )
            if RANK_LATER:
                z = tl.where(is_in_top(z, tokens, k), z, -INF)
            gaps = gaps_below(row_max, z, inverse_temperature, reach)
            votes, shift = add_votes(votes, shift, gaps + log_scale, weights)
        write_result(
            probs, totals, row, row_logits, label_ids, votes, shift, row_max, log_sum,
            vocab, n_labels, ids_per_label, inverse_temperature,
        )  # fmt: skip
    else:
        tl.store(picks + N_TOKENS, n_tokens)
        tl.store(picks + ROW_MAX, row_max.to(tl.int32, bitcast=True))
        tl.store(picks + LOG_SUM, log_sum.to(tl.int32, bitcast=True))
        # Clearing the counter here saves a memset launch.
        tl.store(picks + ARRIVALS, 0)
        if claims is not None:
            claim(claims, distinct, kept, n_tokens, vocab, BLOCK_K, THREADS)


@triton.jit(do_not_specialize=["n_parts", "stored_tiles"])  # they follow the batch size
def vote_kernel(
    logits: tl.tensor,
    picks: tl.tensor,
    partials: tl.tensor,
    log_peak: tl.tensor,
    tile_index: tl.tensor,
    tiles: tl.tensor,
    embeddings: tl.tensor,
    label_ids: tl.tensor,
    probs: tl.tensor,
    totals: tl.tensor,
    logits_stride: tl.int64,
    embeddings_stride: tl.int64,
    vocab: int,
    n_labels: int,
    ids_per_label: int,
    n_parts: int,
    stored_tiles: int,
    inverse_temperature: float,
    reach: float,
    tau: float,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    BLOCK_LABELS: tl.constexpr,
    EVERY_TOKEN: tl.constexpr,
    WIDEN: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Adds up the top tokens' votes, and writes the probabilities.

    There is one program for each row, part of its tokens and tile of labels. The last one merges.
    """
    if USE_PDL:
        gdc_wait()
    n_tiles = (n_labels + LABEL_TILE - 1) // LABEL_TILE
    program, per_row = tl.program_id(0), n_parts * n_tiles
    row, task = (program // per_row).to(tl.int64), program % per_row
    part, tile = task // n_tiles, task % n_tiles
    row_logits = logits + row * logits_stride
    picks += row * (HEADER + 2 * BLOCK_K)
    n_tokens = tl.load(picks + N_TOKENS)
    row_max = tl.load(picks + ROW_MAX).to(tl.float32, bitcast=True)

    votes, shift = tl.zeros((LABEL_TILE,), tl.float32), tl.full((), LOWEST, tl.float32)
    start = part * BLOCK_TOKENS
    # A `while`, since Triton 3.6's interpreter cannot run `range` to a loaded bound.
    while start < n_tokens:
        slots = start + tl.arange(0, BLOCK_TOKENS)
        listed = slots < n_tokens
        tokens = slots if EVERY_TOKEN else tl.load(picks + HEADER + slots, listed, 0)
        z = widen(tl.load(row_logits + tokens, listed, -INF))
        gaps = gaps_below(row_max, z, inverse_temperature, reach)
        if embeddings is None:
            log_scale, weights = table_weights(
                log_peak, tile_index, tiles, tokens, listed, tile, n_tiles, stored_tiles
            )
        else:
            log_scale, weights = cosine_weights(
                embeddings, embeddings_stride, label_ids, tokens, listed, tile,
                vocab, n_labels, ids_per_label, tau, DIM, BLOCK_DIM, WIDEN,
            )  # fmt: skip
        votes, shift = add_votes(votes, shift, gaps + log_scale, weights)
        start += n_parts * BLOCK_TOKENS

    # A partial is stored as its 32 votes, then its shift.
    partials += row * per_row * (LABEL_TILE + 1)
    tl.store(partials + task * (LABEL_TILE + 1) + tl.arange(0, LABEL_TILE), votes)
    tl.store(partials + task * (LABEL_TILE + 1) + LABEL_TILE, shift)
    tl.debug_barrier()  # every thread's stores come before the one thread's release
    if tl.atomic_add(picks + ARRIVALS, 1, sem="acq_rel") == per_row - 1:
        parts, labels = tl.arange(0, BLOCK_PARTS)[:, None], tl.arange(0, BLOCK_LABELS)[None, :]
        stored = (parts < n_parts) & (labels < n_labels)
        partial = partials + (parts * n_tiles + labels // LABEL_TILE) * (LABEL_TILE + 1)
        # ".cg" reads past L1, which does not see other multiprocessors' stores.
        part_votes = tl.load(partial + labels % LABEL_TILE, stored, 0.0, cache_modifier=".cg")
        shifts = tl.load(partial + LABEL_TILE, stored, LOWEST, cache_modifier=".cg")
        best = tl.max(shifts)
        merged = tl.sum(part_votes * tl.exp(shifts - best), 0)
        log_sum = tl.load(picks + LOG_SUM).to(tl.float32, bitcast=True)
        write_result(
            probs, totals, row, row_logits, label_ids, merged, best, row_max, log_sum,
            vocab, n_labels, ids_per_label, inverse_temperature,
        )  # fmt: skip

"""The fused form for many rows: a table like the prepared form's, for just the tokens in use.

Real rows share most of their top tokens. `select_kernel` lists each of them once, `dots_kernel`
multiplies their embeddings with the labels', and `table_kernel` turns the products into weights.
How many there are is known only on the GPU, so both grids are fixed and loop over their tasks.
The list's order varies from run to run, but no token's arithmetic depends on its place.

Bytes, for each distinct token: d elements gathered once, and 8 written for each entry, which is one
id of one label. `products` is `[splits, tokens + 1, entries + 1]`, with the squared norms last.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from semkernel.backends.triton.cosines import add_product, cosines_from, load_columns
from semkernel.backends.triton.scan import INF, widen
from semkernel.backends.triton.select import count, scalar_range, slots_for
from semkernel.backends.triton.vote import LABEL_TILE, nan


@triton.jit
def claim(
    claims: tl.tensor,
    distinct: tl.tensor,
    kept: tl.tensor,
    n_kept: tl.tensor,
    vocab: int,
    BLOCK_K: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    """The first row to ask for a token lists it. `claims[vocab]` counts the list."""
    # No fewer than the threads, so that each atomic's result has one owner.
    slots = scalar_range(max(BLOCK_K, THREADS))
    listed = slots < n_kept
    tokens = tl.load(kept + slots, listed, 0)
    is_new = listed & (tl.atomic_xchg(claims + tokens, 1, listed, sem="relaxed") == 0)
    first = tl.atomic_add(claims + vocab, count(is_new), sem="relaxed")
    tl.store(distinct + first + slots_for(is_new, THREADS), tokens, is_new)


@triton.jit
def count_work(
    claims: tl.tensor,
    vocab: int,
    n_entries: int,
    SPLIT_BELOW: tl.constexpr,
    N_SPANS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The distinct tokens, and the splits of d: few products would leave the GPU idle."""
    n_tokens = tl.full((), 0, tl.int32) + vocab if claims is None else tl.load(claims + vocab)
    return n_tokens, tl.where((n_tokens + 1) * (n_entries + 1) <= SPLIT_BELOW, N_SPANS, 1)


@triton.jit
def sum_of_squares(
    rows: tl.tensor,
    present: tl.tensor,
    span: tl.tensor,
    end_span: tl.tensor,
    DIM: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> tl.tensor:
    squares = tl.zeros((rows.shape[0], BLOCK_DIM), tl.float32)
    while span < end_span:
        # With no `tl.dot` the loop is not pipelined, so unrolling keeps two steps' loads in flight.
        for start in tl.range(0, SPAN, BLOCK_DIM, loop_unroll_factor=2):
            x = widen(load_columns(rows, present, span * SPAN + start, DIM, BLOCK_DIM))
            squares += x * x
        span += 1
    return tl.sum(squares, 1)


@triton.jit
def dots_kernel(
    embeddings: tl.tensor,
    label_ids: tl.tensor,
    claims: tl.tensor,
    distinct: tl.tensor,
    products: tl.tensor,
    embeddings_stride: tl.int64,
    vocab: int,
    n_entries: int,
    DIM: tl.constexpr,
    SPAN: tl.constexpr,
    N_SPANS: tl.constexpr,
    SPLIT_BELOW: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_ENTRIES: tl.constexpr,
    WIDEN: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Multiplies the distinct tokens' embeddings with the labels'.

    A task is a block of tokens, a block of entries and a split of d.

    The norms are tasks of their own, so that each is computed once and the operands of a product
    go straight to the tensor cores.
    """
    if USE_PDL:
        gdc_wait()
        gdc_launch_dependents()
    n_tokens, n_splits = count_work(claims, vocab, n_entries, SPLIT_BELOW, N_SPANS)
    token_blocks, entry_blocks = tl.cdiv(n_tokens, BLOCK_TOKENS), tl.cdiv(n_entries, BLOCK_ENTRIES)

    task = tl.program_id(0)
    while task < (token_blocks + 1) * (entry_blocks + 1) * n_splits:
        block, split = task // n_splits, task % n_splits
        token_block, entry_block = block // (entry_blocks + 1), block % (entry_blocks + 1)
        slots = token_block * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
        entries = entry_block * BLOCK_ENTRIES + tl.arange(0, BLOCK_ENTRIES)
        has_token, has_entry = slots < n_tokens, entries < n_entries
        tokens = slots if claims is None else tl.load(distinct + slots, has_token, 0)
        ids = tl.load(label_ids + entries, has_entry, -1)
        in_range = (ids >= 0) & (ids < vocab)  # the others read as zero rows
        token_rows = embeddings + tokens.to(tl.int64) * embeddings_stride
        label_rows = embeddings + ids * embeddings_stride
        span, end_span = split, split + N_SPANS // n_splits
        sums = products + split * (n_tokens + 1) * (n_entries + 1)

        if entry_block == entry_blocks:
            of_tokens = sum_of_squares(token_rows, has_token, span, end_span, DIM, SPAN, BLOCK_DIM)
            tl.store(sums + slots * (n_entries + 1) + n_entries, of_tokens, has_token)
        elif token_block == token_blocks:
            of_labels = sum_of_squares(label_rows, in_range, span, end_span, DIM, SPAN, BLOCK_DIM)
            tl.store(sums + n_tokens * (n_entries + 1) + entries, of_labels, has_entry)
        else:
            dots = tl.zeros((BLOCK_TOKENS, BLOCK_ENTRIES), tl.float32)
            lost = tl.zeros_like(dots)
            # The inner loop has constant bounds, which pipelining and the interpreter both need.
            while span < end_span:
                for start in range(0, SPAN, BLOCK_DIM):
                    a = load_columns(token_rows, has_token, span * SPAN + start, DIM, BLOCK_DIM)
                    b = load_columns(label_rows, in_range, span * SPAN + start, DIM, BLOCK_DIM)
                    dots, lost = add_product(dots, lost, a, b, WIDEN)
                span += 1
            targets = sums + slots[:, None] * (n_entries + 1) + entries[None, :]
            tl.store(targets, dots, has_token[:, None] & has_entry[None, :])
        task += tl.num_programs(0)


@triton.jit
def add_splits(
    sums: tl.tensor, present: tl.tensor, size: tl.tensor, n_splits: tl.tensor, N_SPANS: tl.constexpr
) -> tl.tensor:
    total = tl.load(sums, present, 0.0)
    for split in tl.static_range(1, N_SPANS):
        total += tl.load(sums + split * size, tl.where(split < n_splits, present, False), 0.0)
    return total


@triton.jit
def table_kernel(
    label_ids: tl.tensor,
    claims: tl.tensor,
    distinct: tl.tensor,
    products: tl.tensor,
    log_peak: tl.tensor,
    tile_index: tl.tensor,
    tiles: tl.tensor,
    vocab: int,
    n_labels: int,
    ids_per_label: int,
    tau: float,
    N_SPANS: tl.constexpr,
    SPLIT_BELOW: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_LABELS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Turns the dot products into a table of weights for the distinct tokens.

    A task is some tokens with all labels. Other tokens' rows are neither written nor read.
    """
    if USE_PDL:
        gdc_wait()
        gdc_launch_dependents()
    n_entries, n_tiles = n_labels * ids_per_label, (n_labels + LABEL_TILE - 1) // LABEL_TILE
    n_tokens, n_splits = count_work(claims, vocab, n_entries, SPLIT_BELOW, N_SPANS)
    size = (n_tokens + 1) * (n_entries + 1)
    if tl.program_id(0) == 0:
        tl.store(tiles + tl.arange(0, LABEL_TILE), 0.0)
    labels = tl.arange(0, BLOCK_LABELS)
    has_label = labels < n_labels

    first = tl.program_id(0) * BLOCK_TOKENS
    while first < n_tokens:
        slots = first + tl.arange(0, BLOCK_TOKENS)
        has_token = slots < n_tokens
        tokens = slots if claims is None else tl.load(distinct + slots, has_token, 0)
        rows = products + slots * (n_entries + 1)
        token_squares = add_splits(rows + n_entries, has_token, size, n_splits, N_SPANS)
        weights = tl.zeros((BLOCK_TOKENS, BLOCK_LABELS), tl.float32)
        invalid = labels < 0
        position = 0
        while position < ids_per_label:
            entries = labels * ids_per_label + position
            ids = tl.load(label_ids + entries, has_label, -1)
            last_row = products + n_tokens * (n_entries + 1)
            label_squares = add_splits(last_row + entries, has_label, size, n_splits, N_SPANS)
            present = has_token[:, None] & has_label[None, :]
            dots = add_splits(rows[:, None] + entries[None, :], present, size, n_splits, N_SPANS)
            cosines = cosines_from(dots, token_squares, label_squares, tokens, ids)
            # A label takes the nearest of its tokens; starting from 0 gives the ReLU.
            weights = tl.maximum(weights, cosines - tau)
            invalid |= (label_squares == 0) & has_label
            position += 1

        # Weights of at most 1 need no scale.
        tl.store(log_peak + tokens, tl.where(tl.max(weights, 1) > 0, 0.0, -INF), has_token)
        first_tile, tile = 1 + slots[:, None] * n_tiles, labels[None, :] // LABEL_TILE
        stored = has_token[:, None] & (tile < n_tiles)
        weights = tl.where(invalid[None, :], nan(), weights)
        tl.store(tiles + first_tile * LABEL_TILE + labels[None, :], weights, stored)
        begins_tile = stored & (labels[None, :] % LABEL_TILE == 0)
        tl.store(tile_index + tokens[:, None] * n_tiles + tile, first_tile + tile, begins_tile)
        first += tl.num_programs(0) * BLOCK_TOKENS

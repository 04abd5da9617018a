"""Pass 2, an exact top k in two stages: the k best groups hold the k best tokens.

Bytes, for a row: V / GROUP maxima and at most BLOCK_K * GROUP logits are read, which at the
default sizes is 4% of what the scan reads, and about 2 k ids are written.

Nothing is sorted. Each stage holds its values in registers, bisects for a threshold that k of
them reach, and compacts those with a prefix sum, in an order that is the same on every run. The
bisection runs on order-preserving integer keys, as a radix select does.
"""

import triton
import triton.language as tl

from semkernel.backends.triton.scan import INF, LOWEST, widen

# Halving the values converges fastest, except near 0; halving their keys always ends. Twelve
# halvings narrow the widest range, a voter's reach, to under 0.2 times the temperature.
VALUE_STEPS = tl.constexpr(12)


@triton.jit
def to_key(value: tl.tensor, SPARE_BITS: tl.constexpr) -> tl.tensor:
    """An integer that sorts as the value does, and steps by one between neighbouring logits."""
    bits = value.to(tl.int32, bitcast=True)
    magnitude = (bits & 0x7FFFFFFF) >> SPARE_BITS
    return tl.where(bits < 0, -magnitude, magnitude)


@triton.jit
def from_key(key: tl.tensor, SPARE_BITS: tl.constexpr) -> tl.tensor:
    magnitude = (tl.abs(key) << SPARE_BITS).to(tl.float32, bitcast=True)
    return tl.where(key < 0, -magnitude, magnitude)


@triton.jit
def scalar_range(SIZE: tl.constexpr) -> tl.tensor:
    """Indices for loads that are not vectorised, and so have the layout of a scatter."""
    return tl.max_contiguous(tl.arange(0, SIZE), 1)


@triton.jit
def count(flags: tl.tensor) -> tl.tensor:
    return tl.sum(flags.to(tl.int32), 0)


@triton.jit
def slots_for(flags: tl.tensor, THREADS: tl.constexpr) -> tl.tensor:
    """Number the set flags from 0, thread by thread, so that most of the sum stays in registers."""
    COLUMNS: tl.constexpr = min(flags.numel, THREADS)
    columns = tl.reshape(flags.to(tl.int32), flags.numel // COLUMNS, COLUMNS)
    in_column = tl.sum(columns, 0, keep_dims=True)
    slots = tl.cumsum(in_column, 1) - in_column + tl.cumsum(columns, 0) - 1
    return tl.reshape(slots, flags.numel)


@triton.jit
def keep_best(
    values: tl.tensor,
    ids: tl.tensor,
    kept_ids: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    id_limit: int,
    k: int,
    capacity: int,
    SPARE_BITS: tl.constexpr,
    THREADS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Store the ids of the best values in [low, high]: k to `capacity` of them, or all.

    Returns how many, and a threshold that they all reach.
    """
    low_key, high_key = to_key(tl.maximum(low, LOWEST), SPARE_BITS), to_key(high, SPARE_BITS)
    n_kept = count(values >= from_key(low_key, SPARE_BITS))
    step = tl.zeros_like(n_kept)
    # The k-th best value stays within [low_key, high_key].
    while (n_kept > capacity) & (low_key < high_key):
        halfway = 0.5 * from_key(low_key, SPARE_BITS) + 0.5 * from_key(high_key, SPARE_BITS)
        middle = tl.where(
            step < VALUE_STEPS, to_key(halfway, SPARE_BITS), (low_key >> 1) + (high_key >> 1)
        )
        middle = tl.minimum(tl.maximum(middle, low_key + 1), high_key)
        n = count(values >= from_key(middle, SPARE_BITS))
        low_key, n_kept = tl.where(n >= k, middle, low_key), tl.where(n >= k, n, n_kept)
        high_key = tl.where(n >= k, high_key, middle - 1)
        step += 1

    # If too many are left they tie, and the bisection goes on over their ids.
    threshold = from_key(low_key, SPARE_BITS)
    first_id, last_id = tl.zeros_like(n_kept), tl.zeros_like(n_kept) + id_limit
    while (n_kept > capacity) & (first_id < last_id):
        middle = (first_id + last_id) // 2
        n = count((values > threshold) | ((values == threshold) & (ids <= middle)))
        last_id, n_kept = tl.where(n >= k, middle, last_id), tl.where(n >= k, n, n_kept)
        first_id = tl.where(n >= k, first_id, middle + 1)

    is_kept = (values > threshold) | ((values == threshold) & (ids <= last_id))
    tl.store(kept_ids + slots_for(is_kept, THREADS), ids, is_kept)
    tl.debug_barrier()  # other threads of this program read the list next
    return n_kept, threshold


@triton.jit
def select_tokens(
    row_logits: tl.tensor,
    groups: tl.tensor,
    group_max: tl.tensor,
    row_max: tl.tensor,
    kept_groups: tl.tensor,
    kept_tokens: tl.tensor,
    vocab: int,
    k: int,
    capacity: int,
    reach: float,
    GROUP: tl.constexpr,
    BLOCK_K: tl.constexpr,
    THREADS: tl.constexpr,
) -> tl.tensor:
    """Store the best k to `capacity` tokens, less any too far down to vote, and count them."""
    # A half type leaves float32's low bits zero. Dropping them shortens the bisection.
    SPARE_BITS: tl.constexpr = 23 - row_logits.dtype.element_ty.fp_mantissa_width
    # One lower than the limit, for rounding; `gaps_below` makes the exact cut.
    floor = tl.maximum(row_max - (reach + 1), LOWEST)
    low = floor
    if groups.numel >= BLOCK_K:
        # Each column has a group that reaches this threshold, so k of them do.
        columns = tl.reshape(group_max, groups.numel // BLOCK_K, BLOCK_K)
        low = tl.maximum(floor, tl.min(tl.max(columns, 0), 0))
    # Spare groups fill lanes that would otherwise idle, and save bisection steps.
    n_groups, threshold = keep_best(
        group_max, groups, kept_groups, low, row_max, groups.numel,
        k, BLOCK_K, SPARE_BITS, THREADS,
    )  # fmt: skip

    # Stage two, on the logits of the groups that were kept.
    index = scalar_range(BLOCK_K * GROUP)
    listed = index // GROUP < n_groups  # sharing this quotient with the address saves a spill
    tokens = tl.load(kept_groups + index // GROUP, listed, 0) * GROUP + index % GROUP
    z = widen(tl.load(row_logits + tokens, listed & (tokens < vocab), -INF))
    low = tl.where(n_groups >= k, threshold, floor)
    n_tokens, _ = keep_best(
        z, tokens, kept_tokens, low, row_max, vocab, k, capacity, SPARE_BITS, THREADS
    )
    return n_tokens


@triton.jit
def is_in_top(z: tl.tensor, tokens: tl.tensor, k: int) -> tl.tensor:
    """Tells which candidates are among the best k.

    For a short list it is quicker to count who beats whom than to bisect to the end.
    """
    ties_lower = (z[:, None] == z[None, :]) & (tokens[:, None] < tokens[None, :])
    return tl.sum(((z[:, None] > z[None, :]) | ties_lower).to(tl.int32), 0) < k

"""Step 3: weighing a block of tokens against a tile of 32 labels, and adding up the votes.

A tally is `votes * exp(shift)`, where the shift follows the best voter so that none underflows.
"""

import triton
import triton.language as tl

from semkernel.backends import table
from semkernel.backends.triton.scan import INF, LOWEST, MAX_GAP, widen

LABEL_TILE = tl.constexpr(table.LABEL_TILE)
NAN = tl.constexpr(0x7FC00000)  # as bits: Triton rejects a global that differs from itself


@triton.jit
def nan() -> tl.tensor:
    return tl.full((), NAN, tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def gaps_below(row_max: tl.tensor, z: tl.tensor) -> tl.tensor:
    """Each token's logit less the row's largest, or -inf if it is too far down to vote."""
    in_reach = z.to(tl.float64) >= row_max.to(tl.float64) - MAX_GAP
    return tl.where(in_reach & (z > -INF), z - row_max, -INF)


@triton.jit
def table_weights(
    log_peak: tl.tensor,
    tile_index: tl.tensor,
    tiles: tl.tensor,
    tokens: tl.tensor,
    listed: tl.tensor,
    tile: int,
    n_tiles: int,
) -> tuple[tl.tensor, tl.tensor]:
    """The prepared form: the log of a scale for each token, and its weights."""
    log_scale = tl.load(log_peak + tokens, listed, -INF)
    index = tl.load(tile_index + tokens.to(tl.int64) * n_tiles + tile, listed, 0).to(tl.int64)
    return log_scale, tl.load(tiles + index[:, None] * LABEL_TILE + tl.arange(0, LABEL_TILE)[None, :])


@triton.jit
def cosines(
    token_rows: tl.tensor,
    label_rows: tl.tensor,
    has_token: tl.tensor,
    has_label: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    WIDEN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Cosines between two sets of rows, in one sweep, and whether each label's row is zero."""
    dots = tl.zeros((token_rows.shape[0], LABEL_TILE), tl.float32)
    lost = tl.zeros_like(dots)
    token_squares = tl.zeros((token_rows.shape[0], BLOCK_DIM), tl.float32)
    label_squares = tl.zeros((LABEL_TILE, BLOCK_DIM), tl.float32)
    for start in range(0, DIM, BLOCK_DIM):
        columns = (start + tl.arange(0, BLOCK_DIM))[None, :]
        a = tl.load(token_rows[:, None] + columns, has_token[:, None] & (columns < DIM), 0.0)
        b = tl.load(label_rows[:, None] + columns, has_label[:, None] & (columns < DIM), 0.0)
        if WIDEN:  # the interpreter multiplies bfloat16 wrongly
            a, b = widen(a), widen(b)
        token_squares += a.to(tl.float32) * a.to(tl.float32)
        label_squares += b.to(tl.float32) * b.to(tl.float32)
        # Tensor cores round toward zero, so they sum one block only, and Kahan's method the rest.
        # Products of half types are exact; three TF32 products give float32 its accuracy.
        term = tl.dot(a, tl.trans(b), lost, input_precision="tf32x3")
        total = dots + term
        lost = term - (total - dots)
        dots = total
    token_norms = tl.sqrt_rn(tl.sum(token_squares, 1))
    label_norms = tl.sqrt_rn(tl.sum(label_squares, 1))
    norms = token_norms[:, None] * label_norms[None, :]
    return tl.minimum(tl.div_rn(dots, tl.where(norms > 0, norms, 1.0)), 1.0), label_norms == 0


@triton.jit
def cosine_weights(
    embeddings: tl.tensor,
    embeddings_stride: int,
    label_ids: tl.tensor,
    tokens: tl.tensor,
    listed: tl.tensor,
    tile: int,
    vocab: int,
    n_labels: int,
    ids_per_label: int,
    tau: float,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    WIDEN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The fused form: 0 for a voter or else -inf, and the weights, NaN for an invalid label."""
    labels = tile * LABEL_TILE + tl.arange(0, LABEL_TILE)
    token_rows = embeddings + tokens.to(tl.int64) * embeddings_stride
    weights = tl.zeros((tokens.shape[0], LABEL_TILE), tl.float32)
    invalid = labels < 0
    position = 0
    while position < ids_per_label:
        ids = tl.load(label_ids + labels * ids_per_label + position, labels < n_labels, -1)
        in_range = (ids >= 0) & (ids < vocab)
        label_rows = embeddings + ids * embeddings_stride
        cosine, is_zero = cosines(token_rows, label_rows, listed, in_range, DIM, BLOCK_DIM, WIDEN)
        cosine = tl.where(tokens[:, None] == ids[None, :], 1.0, cosine)
        weights = tl.maximum(weights, cosine - tau)
        invalid |= is_zero & (labels < n_labels)
        position += 1
    return tl.where(tl.max(weights, 1) > 0, 0.0, -INF), tl.where(invalid[None, :], nan(), weights)


@triton.jit
def add_votes(
    votes: tl.tensor, shift: tl.tensor, scores: tl.tensor, weights: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    new_shift = tl.maximum(shift, tl.max(scores, 0))
    added = tl.sum(tl.exp(scores - new_shift)[:, None] * weights, 0)
    return votes * tl.exp(shift - new_shift) + added, new_shift


@triton.jit
def own_token_votes(
    row_logits: tl.tensor,
    label_ids: tl.tensor,
    labels: tl.tensor,
    vocab: int,
    n_labels: int,
    ids_per_label: int,
) -> tl.tensor:
    """The constrained softmax before normalising, for a row where nobody votes."""
    votes = tl.zeros(labels.shape, tl.float32)
    shift = tl.full((), LOWEST, tl.float32)
    id_rows = label_ids + labels * ids_per_label
    position = 0
    while position < ids_per_label:
        ids = tl.load(id_rows + position, labels < n_labels, -1)
        counts = (ids >= 0) & (ids < vocab)
        earlier = 0
        while earlier < position:
            counts &= ids != tl.load(id_rows + earlier, labels < n_labels, -1)
            earlier += 1
        z = widen(tl.load(row_logits + ids, counts, -INF))
        new_shift = tl.maximum(shift, tl.max(z, 0))
        votes = votes * tl.exp(shift - new_shift) + tl.exp(z - new_shift)
        shift = new_shift
        position += 1
    return votes


@triton.jit
def write_result(
    probs: tl.tensor,
    totals: tl.tensor,
    row: tl.tensor,
    row_logits: tl.tensor,
    label_ids: tl.tensor,
    votes: tl.tensor,
    shift: tl.tensor,
    row_max: tl.tensor,
    log_sum: tl.tensor,
    vocab: int,
    n_labels: int,
    ids_per_label: int,
) -> None:
    labels = tl.arange(0, votes.shape[0])
    total = tl.sum(votes, 0)
    if totals is not None:
        log_total = tl.where(total == 0, -INF, shift + tl.log(total) - log_sum)
        tl.store(totals + 2 * row, tl.where(row_max < INF, log_total, nan()))
        tl.store(totals + 2 * row + 1, tl.where(row_max < INF, row_max + log_sum, nan()))
    if total == 0:
        votes = own_token_votes(row_logits, label_ids, labels, vocab, n_labels, ids_per_label)
        total = tl.sum(votes, 0)
    result = tl.where(row_max < INF, tl.div_rn(votes, total), nan())
    tl.store(probs + row * n_labels + labels, result, labels < n_labels)

"""The fused form for few rows: w(v, l) from the embeddings of some tokens and a tile of labels.

Bytes, for a block of tokens: their rows and the tile's 32 label rows, d elements each, once for
each id that a label may have. The labels' rows are the same for every block, so they come from L2.

This is a gather fused into a matrix product: dot products and both norms come from one sweep over
d, and no `[k, d]` copy exists. Blocks use tensor cores, with 3xTF32 for float32 and Kahan
summation between steps. A lone token uses plain multiply-adds.
"""

import triton
import triton.language as tl

from semkernel.backends.triton.scan import INF, widen
from semkernel.backends.triton.vote import LABEL_TILE, nan


@triton.jit
def load_columns(
    rows: tl.tensor, present: tl.tensor, start: int, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr
) -> tl.tensor:
    columns = (start + tl.arange(0, BLOCK_DIM))[None, :]
    return tl.load(rows[:, None] + columns, present[:, None] & (columns < DIM), 0.0)


@triton.jit
def add_product(
    dots: tl.tensor, lost: tl.tensor, a: tl.tensor, b: tl.tensor, WIDEN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Adds `a @ b.T` to `dots`. `lost` carries what rounding has dropped so far."""
    if WIDEN:  # the interpreter multiplies bfloat16 wrongly
        a, b = widen(a), widen(b)
    # Tensor cores round toward zero, so they sum one block only, and Kahan's method the rest.
    # Products of half types are exact; three TF32 products give float32 its accuracy.
    term = tl.dot(a, tl.trans(b), lost, input_precision="tf32x3")
    total = dots + term
    return total, term - (total - dots)


@triton.jit
def cosines_from(
    dots: tl.tensor,
    token_squares: tl.tensor,
    label_squares: tl.tensor,
    tokens: tl.tensor,
    ids: tl.tensor,
) -> tl.tensor:
    norms = tl.sqrt_rn(token_squares)[:, None] * tl.sqrt_rn(label_squares)[None, :]
    # Correctly rounded, like the roots: a cosine's error is large beside cosine - tau.
    cosines = tl.minimum(tl.div_rn(dots, tl.where(norms > 0, norms, 1.0)), 1.0)
    return tl.where(tokens[:, None] == ids[None, :], 1.0, cosines)


@triton.jit
def sweep_one_token(
    token_rows: tl.tensor,
    label_rows: tl.tensor,
    has_token: tl.tensor,
    has_label: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Dot products and squared norms by plain multiplication, which lets a few rows fill a GPU."""
    dots = tl.zeros((LABEL_TILE, BLOCK_DIM), tl.float32)
    token_squares = tl.zeros((1, BLOCK_DIM), tl.float32)
    label_squares = tl.zeros_like(dots)
    # With no `tl.dot` the loop is not pipelined, so unrolling keeps two steps' loads in flight.
    for start in tl.range(0, DIM, BLOCK_DIM, loop_unroll_factor=2):
        a = widen(load_columns(token_rows, has_token, start, DIM, BLOCK_DIM))
        b = widen(load_columns(label_rows, has_label, start, DIM, BLOCK_DIM))
        dots += a * b
        token_squares += a * a
        label_squares += b * b
    return tl.sum(dots, 1)[None, :], tl.sum(token_squares, 1), tl.sum(label_squares, 1)


@triton.jit
def sweep_block(
    token_rows: tl.tensor,
    label_rows: tl.tensor,
    has_token: tl.tensor,
    has_label: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    WIDEN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Gives a block of tokens' dot products and squared norms, on tensor cores."""
    dots = tl.zeros((token_rows.shape[0], LABEL_TILE), tl.float32)
    lost = tl.zeros_like(dots)
    token_squares = tl.zeros((token_rows.shape[0], BLOCK_DIM), tl.float32)
    label_squares = tl.zeros((LABEL_TILE, BLOCK_DIM), tl.float32)
    for start in range(0, DIM, BLOCK_DIM):
        a = load_columns(token_rows, has_token, start, DIM, BLOCK_DIM)
        b = load_columns(label_rows, has_label, start, DIM, BLOCK_DIM)
        if WIDEN:
            a, b = widen(a), widen(b)
        token_squares += a.to(tl.float32) * a.to(tl.float32)
        label_squares += b.to(tl.float32) * b.to(tl.float32)
        dots, lost = add_product(dots, lost, a, b, WIDEN)
    return dots, tl.sum(token_squares, 1), tl.sum(label_squares, 1)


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
        if tokens.numel == 1:
            sums = sweep_one_token(token_rows, label_rows, listed, in_range, DIM, BLOCK_DIM)
        else:
            sums = sweep_block(token_rows, label_rows, listed, in_range, DIM, BLOCK_DIM, WIDEN)
        dots, token_squares, label_squares = sums
        cosine = cosines_from(dots, token_squares, label_squares, tokens, ids)
        # A label takes the nearest of its tokens; starting from 0 gives the ReLU.
        weights = tl.maximum(weights, cosine - tau)
        # An id out of range was loaded as zeros, so this catches it too.
        invalid |= (label_squares == 0) & (labels < n_labels)
        position += 1
    return tl.where(tl.max(weights, 1) > 0, 0.0, -INF), tl.where(invalid[None, :], nan(), weights)

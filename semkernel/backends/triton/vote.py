"""Pass 3, the vote: s(l) = sum of exp((z_v - max z) / temperature) * w(v, l), for 32 labels.

Bytes, for each top token and tile of the prepared table: its logit, 8 bytes of scale and index, and
one 128-byte tile. For each row, L probabilities are written.

The sum is an online softmax. It is held as `votes * exp(shift)`, and the shift follows the best
voter so far, so a row whose voters all lie far below its maximum does not underflow.
"""

import triton
import triton.language as tl

from semkernel.backends import base
from semkernel.backends.triton.scan import INF, LOWEST, widen

LABEL_TILE = tl.constexpr(base.LABEL_TILE)
NAN = tl.constexpr(0x7FC00000)  # as bits: Triton rejects a global that differs from itself


@triton.jit
def nan() -> tl.tensor:
    return tl.full((), NAN, tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def gaps_below(
    row_max: tl.tensor, z: tl.tensor, inverse_temperature: float, reach: float
) -> tl.tensor:
    """Each token's logit less the row's largest, over the temperature; -inf if out of reach."""
    # In float64, so that the cut falls where the reference's does.
    in_reach = z.to(tl.float64) >= row_max.to(tl.float64) - reach
    return tl.where(in_reach & (z > -INF), (z - row_max) * inverse_temperature, -INF)


@triton.jit
def table_weights(
    log_peak: tl.tensor,
    tile_index: tl.tensor,
    tiles: tl.tensor,
    tokens: tl.tensor,
    listed: tl.tensor,
    tile: int,
    n_tiles: int,
    stored_tiles: int,
) -> tuple[tl.tensor, tl.tensor]:
    """The log of a scale for each token, NaN if its index is out of range, and its weights."""
    log_scale = tl.load(log_peak + tokens, listed, -INF)
    # A masked slot reads tile 0, which is all zeros, so the next load needs no mask.
    index = tl.load(tile_index + tokens.to(tl.int64) * n_tiles + tile, listed, 0).to(tl.int64)
    in_range = (index >= 0) & (index < stored_tiles)
    first = tl.where(in_range, index, 0) * LABEL_TILE
    weights = tl.load(tiles + first[:, None] + tl.arange(0, LABEL_TILE)[None, :])
    return tl.where(in_range, log_scale, nan()), weights


@triton.jit
def add_votes(
    votes: tl.tensor, shift: tl.tensor, scores: tl.tensor, weights: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Takes one step of an online softmax: adds a block of tokens, and moves the shift."""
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
    inverse_temperature: float,
) -> tl.tensor:
    """The constrained softmax before normalising, for a row where nobody votes."""
    votes = tl.zeros(labels.shape, tl.float32)
    if ids_per_label == 0:  # labels without tokens share evenly
        votes = (labels < n_labels).to(tl.float32)
    shift = tl.full((), LOWEST, tl.float32)
    id_rows = label_ids + labels * ids_per_label
    position = 0
    while position < ids_per_label:
        ids = tl.load(id_rows + position, labels < n_labels, -1)
        counts = (ids >= 0) & (ids < vocab)
        votes = tl.where(counts | (labels >= n_labels), votes, nan())
        # Short labels are padded with repeats, and a token counts once.
        earlier = 0
        while earlier < position:
            counts &= ids != tl.load(id_rows + earlier, labels < n_labels, -1)
            earlier += 1
        z = widen(tl.load(row_logits + ids, counts, -INF))
        new_shift = tl.maximum(shift, tl.max(z, 0))
        rescale = tl.exp((shift - new_shift) * inverse_temperature)
        votes = votes * rescale + tl.exp((z - new_shift) * inverse_temperature)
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
    inverse_temperature: float,
) -> None:
    """Stores a row's shares of the votes, and its totals if they are wanted."""
    labels = tl.arange(0, votes.shape[0])
    total = tl.sum(votes, 0)
    if totals is not None:
        log_total = tl.where(total == 0, -INF, shift + tl.log(total) - log_sum)
        logsumexp = row_max * inverse_temperature + log_sum
        tl.store(totals + 2 * row, tl.where(row_max < INF, log_total, nan()))
        tl.store(totals + 2 * row + 1, tl.where(row_max < INF, logsumexp, nan()))
    if total == 0:
        votes = own_token_votes(
            row_logits, label_ids, labels, vocab, n_labels, ids_per_label, inverse_temperature
        )
        total = tl.sum(votes, 0)
    # 0 / 0 gives the NaN of a row where no label has any probability.
    result = tl.where(row_max < INF, tl.div_rn(votes, total), nan())
    tl.store(probs + row * n_labels + labels, result, labels < n_labels)

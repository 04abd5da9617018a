"""Centred embeddings, and the table of the classifiers that 0.2 saved.

There a label's own tokens count in full, at any rank and for it alone. With a `cap`, a token's
probability counts once, and neighbours add at most that much for each unit that own tokens have.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from semkernel._utils.tensors import numbered_blocks, row_blocks
from semkernel.ops import validation
from semkernel.ops.weights import cosine_weights, directions

_BLOCK_ELEMENTS = 1 << 21  # for each temporary: 16 MB in float64


def centred_weights(
    embeddings: Tensor,
    own_tokens: list[list[int]],
    tau: float,
    silent: Sequence[int],
    counts_once: bool,
) -> Tensor:
    """Computes the `[V, L]` table, in which the `silent` tokens have no weight.

    With `counts_once`, a token's weights add up to at most those of a label's own token.
    """
    ids = validation.checked_label_ids(own_tokens, len(embeddings), embeddings.device)
    mean = mean_embedding(embeddings)
    labels = directions(embeddings[ids] - mean)
    table = embeddings.new_empty(len(embeddings), len(own_tokens), dtype=torch.float32)
    for tokens, raw in numbered_blocks(embeddings, ids.numel(), _BLOCK_ELEMENTS):
        rows = (raw - mean) * raw.any(-1, keepdim=True)  # a padded vocabulary's stay zero
        weights = cosine_weights(rows, tokens, labels, ids, tau)
        shrink = _shrink(weights, tau) if counts_once else 1
        table[tokens] = (shrink * weights + (shrink - 1) * tau).relu().float()
    table[silent] = 0
    return table


def mean_embedding(embeddings: Tensor) -> Tensor:
    blocks = row_blocks(embeddings, embeddings.shape[1], _BLOCK_ELEMENTS)
    return torch.stack([block.float().sum(0) for block in blocks]).sum(0) / len(embeddings)


def _shrink(weights: Tensor, tau: float) -> Tensor:
    """The largest factor up to 1 on each token's cosines that keeps its weights' sum to 1 - tau.

    As in sparsemax, the sum is linear in the factor once it is known how many labels stay above
    tau. Every count gives a bound, and the right one gives the least.
    """
    cosines = weights.sort(descending=True).values + tau
    counts = torch.arange(1, weights.shape[1] + 1, device=weights.device)
    bounds = (1 - tau + tau * counts.to(weights.dtype)) / cosines.cumsum(1)
    return bounds.amin(1, keepdim=True).clamp(max=1)

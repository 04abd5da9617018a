"""Neighbours by centred embeddings, in which an unrelated token has cosine 0 in any model.

The labels' own tokens are left out, so that `positive` never votes for `negative`.
"""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from semkernel._utils.tensors import numbered_blocks, row_blocks
from semkernel.ops import validation
from semkernel.ops.weights import cosine_weights, directions

_BLOCK_ELEMENTS = 1 << 21  # for each temporary: 16 MB in float64


class WithStandIns(NamedTuple):
    embeddings: Tensor
    label_ids: list[list[int]]


def neighbour_weights(embeddings: Tensor, own_tokens: list[list[int]], tau: float) -> Tensor:
    """The `[V, L]` table for the prepared form."""
    ids = validation.checked_label_ids(own_tokens, len(embeddings), embeddings.device)
    mean = _mean(embeddings)
    labels = directions(embeddings[ids] - mean)
    weights = torch.empty(len(embeddings), len(ids), dtype=torch.float32, device=ids.device)
    for tokens, rows in _blocks(embeddings, mean, ids.numel()):
        weights[tokens] = cosine_weights(rows, tokens, labels, ids, tau).float()
    return weights.index_fill_(0, ids.flatten(), 0)


def with_stand_ins(embeddings: Tensor, own_tokens: list[list[int]]) -> WithStandIns:
    """For the fused form: a centred copy whose labels are extra rows, past the vocabulary."""
    vocab, own = len(embeddings), [token for ids in own_tokens for token in ids]
    copy = embeddings.new_empty(vocab + len(own), embeddings.shape[1], dtype=torch.float32)
    for tokens, rows in _blocks(embeddings, _mean(embeddings), 1):
        copy[tokens] = rows
    copy[vocab:] = copy[own]
    copy[own] = 0
    ends = accumulate(map(len, own_tokens))
    stand_ins = [
        list(range(vocab + end - len(ids), vocab + end))
        for end, ids in zip(ends, own_tokens, strict=True)
    ]
    return WithStandIns(copy, stand_ins)


def _mean(embeddings: Tensor) -> Tensor:
    blocks = row_blocks(embeddings, embeddings.shape[1], _BLOCK_ELEMENTS)
    return torch.stack([block.float().sum(0) for block in blocks]).sum(0) / len(embeddings)


def _blocks(embeddings: Tensor, mean: Tensor, n_columns: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Token ids with their centred rows. The zero rows of a padded vocabulary stay zero."""
    for ids, rows in numbered_blocks(embeddings, n_columns, _BLOCK_ELEMENTS):
        yield ids, (rows - mean) * rows.any(-1, keepdim=True)

"""Neighbours by centred embeddings, in which an unrelated token has cosine 0 in any model.

The labels' own tokens are left out, so that `positive` never votes for `negative`.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from semkernel._utils.tensors import numbered_blocks, row_blocks
from semkernel.ops import validation
from semkernel.ops.weights import cosine_weights, directions

_BLOCK_ELEMENTS = 1 << 21  # for each temporary: 16 MB in float64
_EXTRA_COLUMNS = 16  # one is needed; the rest keep rows aligned for the kernels' wide loads


class WithStandIns(NamedTuple):
    embeddings: Tensor
    label_ids: list[list[int]]


class _Block(NamedTuple):
    tokens: Tensor  # [N]
    rows: Tensor  # [N, d], centred
    weights: Tensor  # [N, L]
    shrink: Tensor  # [N, 1]: what the cosines were multiplied by


class Centred(NamedTuple):
    embeddings: Tensor
    own_tokens: list[list[int]]
    tau: float
    silent: Sequence[int]  # tokens that do not vote, since they count already
    counts_once: bool  # whether a token's weights add up to at most an own token's

    def weights(self) -> Tensor:
        """The `[V, L]` table for the prepared form."""
        shape = len(self.embeddings), len(self.own_tokens)
        weights = self.embeddings.new_empty(shape, dtype=torch.float32)
        for block in self._blocks():
            weights[block.tokens] = block.weights.float()
        weights[self.silent] = 0
        return weights

    def with_stand_ins(self) -> WithStandIns:
        """For the fused form: a centred copy whose labels are extra rows, past the vocabulary."""
        (vocab, dim), own = self.embeddings.shape, [t for ids in self.own_tokens for t in ids]
        shape = vocab + len(own), dim + _EXTRA_COLUMNS
        copy = self.embeddings.new_zeros(shape, dtype=torch.float32)
        for tokens, rows, _, shrink in self._blocks():
            copy[tokens, :dim] = rows.float()
            # Leaning into a dimension that no label has shrinks all of a row's cosines alike.
            copy[tokens, dim] = (rows.norm(dim=1) * (shrink[:, 0] ** -2 - 1).sqrt()).float()
        copy[vocab:, :dim] = copy[own, :dim]
        copy[self.silent] = 0
        ends = accumulate(map(len, self.own_tokens))
        stand_ins = [
            list(range(vocab + end - len(ids), vocab + end))
            for end, ids in zip(ends, self.own_tokens, strict=True)
        ]
        return WithStandIns(copy, stand_ins)

    def _blocks(self) -> Iterator[_Block]:
        embeddings, tau = self.embeddings, self.tau
        ids = validation.checked_label_ids(self.own_tokens, len(embeddings), embeddings.device)
        mean = _mean(embeddings)
        labels = directions(embeddings[ids] - mean)
        for tokens, raw in numbered_blocks(embeddings, ids.numel(), _BLOCK_ELEMENTS):
            rows = (raw - mean) * raw.any(-1, keepdim=True)  # a padded vocabulary's stay zero
            weights = cosine_weights(rows, tokens, labels, ids, tau)
            shrink = _shrink(weights, tau) if self.counts_once else torch.ones_like(weights[:, :1])
            yield _Block(tokens, rows, (shrink * weights + (shrink - 1) * tau).relu(), shrink)


def _mean(embeddings: Tensor) -> Tensor:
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

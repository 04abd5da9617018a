"""The prepared form's `[V, L]` weights, stored sparsely in tiles of 32 labels."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from semkernel.backends.base import LABEL_TILE, Lookup, ScaledWeights, count_tiles
from semkernel.ops.weights import scaled_by_peak


class WeightTable(NamedTuple):
    """w(v, l) = exp(log_peak[v]) * tiles[tile_index[v, l // 32], l % 32].

    Tile 0 is all zeros and stands for every empty tile. Taking each token's largest weight out
    keeps sums in range, whatever the scale of the weights.
    """

    log_peak: Tensor  # float32 [V]; -inf for a token that votes for nothing
    tile_index: Tensor  # int32 [V, ceil(L / 32)]
    tiles: Tensor  # float32 [1 + non-empty tiles, 32]

    @classmethod
    def pack(
        cls, blocks: Iterable[Tensor], vocab: int, n_labels: int, device: torch.device
    ) -> "WeightTable":
        """Build the table from consecutive blocks of rows, so that `[V, L]` never exists."""
        n_tiles = count_tiles(n_labels)
        log_peak = torch.empty(vocab, dtype=torch.float32, device=device)
        tile_index = torch.empty(vocab, n_tiles, dtype=torch.int32, device=device)
        tiles = [log_peak.new_zeros(1, LABEL_TILE)]
        start, n_stored = 0, 0
        for block in blocks:
            rows = slice(start, start + len(block))
            log_peak[rows], scaled = scaled_by_peak(block)
            scaled = torch.nn.functional.pad(scaled.float(), (0, -n_labels % LABEL_TILE))
            scaled = scaled.reshape(-1, LABEL_TILE)
            used = scaled.amax(-1) > 0
            # Tiles in use are numbered from 1 in order; the others point at tile 0.
            tile_index[rows] = ((used.cumsum(0) + n_stored) * used).view(-1, n_tiles)
            tiles.append(scaled[used])
            start, n_stored = rows.stop, n_stored + len(tiles[-1])
        return cls(log_peak, tile_index, torch.cat(tiles))

    @property
    def vocab(self) -> int:
        return self.log_peak.shape[0]

    def lookup(self, label_ids: Tensor) -> Lookup:
        def of_tokens(tokens: Tensor) -> ScaledWeights:
            scaled = self.tiles[self.tile_index[tokens]].flatten(-2)[..., : len(label_ids)]
            return ScaledWeights(self.log_peak[tokens], scaled)

        return of_tokens

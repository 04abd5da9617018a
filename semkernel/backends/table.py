"""The prepared form's `[V, L]` weights, stored sparsely in tiles of 32 labels."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

LABEL_TILE = 32  # a warp, and `kLabelTile` in csrc/problem.h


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
            peak = block.amax(-1, keepdim=True)
            scaled = (block / peak.where(peak > 0, 1.0)).float()
            scaled = torch.nn.functional.pad(scaled, (0, -n_labels % LABEL_TILE))
            scaled = scaled.reshape(-1, LABEL_TILE)
            used = scaled.amax(-1) > 0
            log_peak[rows] = peak.squeeze(-1).log()
            tile_index[rows] = ((used.cumsum(0) + n_stored) * used).view(-1, n_tiles)
            tiles.append(scaled[used])
            start, n_stored = rows.stop, n_stored + len(tiles[-1])
        return cls(log_peak, tile_index, torch.cat(tiles))

    def scaled_rows(self, tokens: Tensor, n_labels: int) -> Tensor:
        """The `[..., L]` weights of `tokens`, each row divided by its peak."""
        return self.tiles[self.tile_index[tokens]].flatten(-2)[..., :n_labels]


def count_tiles(n_labels: int) -> int:
    return -(-n_labels // LABEL_TILE)

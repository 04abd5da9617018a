"""The prepared form's `[V, L]` weights, stored sparsely in tiles of 32 labels."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from semkernel._utils.tensors import signature_of
from semkernel.backends.base import LABEL_TILE, Lookup, ScaledWeights, count_tiles
from semkernel.ops import validation
from semkernel.ops.weights import scaled_by_peak

_DTYPES = (torch.float32, torch.int32, torch.float32)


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

    def check(self, label_ids: Tensor) -> None:
        """Raises unless the kernels can read the table. No value is looked at."""
        device = getattr(self.log_peak, "device", torch.device("cpu"))
        for name, tensor, dtype in zip(self._fields, self, _DTYPES, strict=True):
            validation.check_typed(name, tensor, dtype, device)
        validation.check_label_matrix(label_ids, device, least_ids=0)
        if self.tiles.shape == (0, LABEL_TILE):
            raise ValueError("the table is empty, as `to_empty` leaves it: load a state_dict")
        if (
            self.log_peak.dim() != 1
            or self.vocab == 0
            or self.tile_index.shape != (self.vocab, count_tiles(label_ids.shape[0]))
            or self.tiles.shape[1:] != (LABEL_TILE,)
        ):
            shapes = ", ".join(f"{name} {tuple(x.shape)}" for name, x in self._asdict().items())
            raise ValueError(f"the table is damaged: {shapes} for {len(label_ids)} labels")

    def check_values(self, label_ids: Tensor) -> None:
        """Raises if a value is invalid. It reads the whole table, which synchronises a GPU."""
        is_sound = {
            "label_ids": label_ids.numel() == 0 or _lies_within(label_ids, 0, self.vocab - 1),
            "log_peak": self.log_peak.max() < torch.inf,
            "tile_index": _lies_within(self.tile_index, 0, len(self.tiles) - 1),
            "tiles": _lies_within(self.tiles, 0, 1) and not self.tiles[0].any(),
        }
        for name, sound in is_sound.items():
            if not sound:
                raise ValueError(f"the table is damaged: {name} has a value out of range")

    @property
    def vocab(self) -> int:
        return self.log_peak.shape[0]

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self

    def signature(self) -> Hashable:
        return tuple(map(signature_of, self))

    def addresses(self) -> tuple[int, ...]:
        return self.log_peak.data_ptr(), self.tile_index.data_ptr(), self.tiles.data_ptr(), 0, 0

    def lookup(self, label_ids: Tensor) -> Lookup:
        def of_tokens(tokens: Tensor) -> ScaledWeights:
            # Raising on a bad index would synchronise, so it gives NaN.
            index = self.tile_index[tokens]
            safe_index = index.clamp(0, len(self.tiles) - 1)
            tiles = self.tiles[safe_index].where((safe_index == index)[..., None], torch.nan)
            return ScaledWeights(self.log_peak[tokens], tiles.flatten(-2)[..., : len(label_ids)])

        return of_tokens


def _lies_within(tensor: Tensor, low: int, high: int) -> bool:
    least, most = tensor.aminmax()
    return low <= least.item() and most.item() <= high

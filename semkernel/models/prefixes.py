"""The keys and values of prompts that a model has read, for later prompts that begin alike."""

from bisect import bisect
from collections.abc import Sequence

import torch
from torch import Tensor

from semkernel._utils.iteration import common_length
from semkernel.models.forward import LayerCache


class Prefixes:
    """Some prompts, and where their tokens lie in a cache. It never changes: threads may share it.

    Args:
        slots: for each prompt `[tokens, 2]`, each token's sequence in the cache and its column.
    """

    def __init__(
        self,
        prompts: Sequence[list[int]] = (),
        slots: Sequence[Tensor] = (),
        layers: Sequence[LayerCache] = (),
    ) -> None:
        self._prompts, self._slots, self._layers = prompts, slots, layers
        self._sorted = sorted(range(len(prompts)), key=prompts.__getitem__)

    def slots_of(self, tokens: list[int]) -> Tensor:
        """Gives `[n, 2]`, for the longest start of these tokens that is held."""
        # In sorted order, the prompt that begins most alike is a neighbour.
        at = bisect(self._sorted, tokens, key=self._prompts.__getitem__)
        near = self._sorted[max(0, at - 1) : at + 1]
        found = [self._slots[row][: common_length(self._prompts[row], tokens)] for row in near]
        return max(found, key=len, default=torch.empty(0, 2, dtype=torch.int64, device="cpu"))

    def gathered(self, slots: Tensor) -> list[LayerCache]:
        """Copies the tokens at `[B, n, 2]` into a cache of B sequences."""
        # A model's layers may lie on several devices.
        at = {x: slots.to(x).unbind(-1) for x in {layer.keys.device for layer in self._layers}}
        return [
            LayerCache(*(x.transpose(1, 2)[at[x.device]].transpose(1, 2) for x in layer))
            for layer in self._layers
        ]

    def first(self) -> "Prefixes":
        """Gives a copy with only the first prompt, which is small enough to keep between calls."""
        columns = torch.arange(len(self._prompts[0]), device="cpu")
        slots = torch.stack([torch.zeros_like(columns), columns], 1)
        return Prefixes(self._prompts[:1], [slots], self.gathered(self._slots[0][None]))


NO_PREFIXES = Prefixes()

"""Listing only a text's likeliest labels. A long list is slow, and misleads small models."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from semkernel.engine.pooling import Opinion
from semkernel.engine.prompt import Prompt

MOST_LISTED = 8  # of more labels than this, a prompt shows a shortlist
LENGTH = 5


class Shortlist:
    """Picks each text's labels, and words the prompt that lists them.

    Args:
        shown: each label as a prompt has it.
        listing: gives the prompt that lists the labels at some places.
        other: the place of the label for texts that fit no other, which ends every list.

    Attributes:
        prompt: the one with the longest labels, which stands for them all.
    """

    def __init__(
        self, shown: Sequence[str], listing: Callable[[Sequence[int]], Prompt], other: int | None
    ) -> None:
        self.listing, self._last = listing, [] if other is None else [other]
        # Ties go by name, so that the labels' order never matters.
        places = sorted({*range(len(shown))} - {other}, key=shown.__getitem__)
        self._by_name = torch.tensor(places, device="cpu")
        longest = sorted(places, key=lambda place: listing([place] * LENGTH + self._last).room())
        self.prompt = listing(longest[:LENGTH] + self._last)

    def of(self, opinions: Sequence[Opinion]) -> Tensor:
        """Picks each text's likeliest labels `[N, n]`, best first, as weak models favour that."""
        weighted = torch.stack([each.weighted for each in opinions]).sum(0)[:, self._by_name]
        ranked = weighted.nan_to_num().argsort(dim=1, descending=True, stable=True)
        best = self._by_name[ranked[:, :LENGTH]]
        return torch.cat([best, best.new_tensor(self._last).expand(len(best), -1)], 1)

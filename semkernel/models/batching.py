"""Which prompts go through a local model together."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch

from semkernel.models.branching import LONGEST_MASKED
from semkernel.models.packing import PACK_TOKENS, Rows, n_tokens, stem_of

_TOKENS_PER_PROMPT = 256  # with a `batch_size` of the user's, longer prompts get fewer rows


class Limits(NamedTuple):
    """The most that a batch may hold."""

    prompts: int
    tokens: int
    padding: int  # tokens that cost about as much as a further pass does

    @classmethod
    def of(cls, device: torch.device, batch_size: int | None) -> "Limits":
        usual = cls(64, 4096, 256) if device.type == "cpu" else cls(256, 16384, 4096)
        return (
            cls(batch_size, batch_size * _TOKENS_PER_PROMPT, usual.padding) if batch_size else usual
        )

    def halved(self) -> "Limits":
        return self._replace(prompts=max(1, self.prompts // 2), tokens=self.tokens // 2)


class Queue:
    """The prompts that wait, longest first, so that a batch too large for memory shows at once.

    Args:
        texts: which text each is about.
        packable: the longest prompt that can share what it has in common with others.
    """

    def __init__(self, prompts: Sequence[list[int]], texts: Sequence[int], packable: float) -> None:
        self._prompts, self._packable = prompts, packable
        groups: dict[Hashable, Rows] = defaultdict(list)
        for row, prompt in enumerate(prompts):
            groups[texts[row] if len(prompt) <= packable else (row,)].append(row)
        self._groups = sorted(groups.values(), key=self._longest, reverse=True)
        self._shared = len(stem_of(prompts, range(len(prompts))))

    def __bool__(self) -> bool:
        return bool(self._groups)

    def next_batch(self, limits: Limits) -> list[Rows]:
        """Gives the rows about each text. A text's rows are divided only if they fit no batch."""
        first = self._groups[0]
        longest, size = self._longest(first), min(len(first), limits.prompts)
        while size > 1 and self._tokens(first[:size], longest) > max(limits.tokens, 2 * longest):
            size //= 2
        batch = [first[:size]]
        is_packed = longest <= self._packable
        if size < len(first) or (is_packed and longest - self._shared > LONGEST_MASKED):
            return batch
        used = Limits(size, self._tokens(first, longest), 0)
        for rows in self._groups[1 : limits.prompts]:
            padding = 0 if is_packed else longest - self._longest(rows)
            added = len(rows), self._tokens(rows, longest), padding
            used = Limits(*map(sum, zip(used, added, strict=True)))
            if any(map(int.__gt__, used, limits)) or is_packed != self._is_packed(rows):
                break
            batch.append(rows)
        return batch

    def remove(self, batch: list[Rows]) -> None:
        """Takes off what `next_batch` gave."""
        rest = self._groups[len(batch) - 1][len(batch[-1]) :]
        self._groups[: len(batch)] = [rest] if rest else []

    def _longest(self, rows: Rows) -> int:
        return max(len(self._prompts[row]) for row in rows)

    def _is_packed(self, rows: Rows) -> bool:
        return self._longest(rows) <= self._packable

    def _tokens(self, rows: Rows, longest: int) -> int:
        """Counts a text's own tokens, and its part of its pack's copy of the common start."""
        if not self._is_packed(rows):
            return longest
        own = n_tokens(self._prompts, rows, self._shared)
        return own + self._shared * min(own, PACK_TOKENS) // PACK_TOKENS

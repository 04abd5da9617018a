"""Laying prompts out end to end in the sequences of a batch, with what they share there once.

    pack 0:  | cached start | text 0 | its prompts' ends | text 3 | its prompts' ends | last tokens
    pack 1:  | cached start | padding | text 1 | its prompts' ends | text 2 | ends    | last tokens

Each token keeps the position that it has in its own prompt, and a mask lets it see only that
prompt's earlier tokens. Last tokens go last, so that no others meet the head.
"""

import heapq
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from semkernel._utils.iteration import chunks, common_length, common_start

PACK_TOKENS = 256  # longer packs would spend their savings on masked attention
_CACHED, _NEW, _LAST = range(3)

Rows = list[int]  # places among the prompts


class Packs(NamedTuple):
    """N prompts in P sequences, whose W columns are first cached ones and then new ones."""

    sources: Tensor  # [P, cached, 2]: the slots of the earlier cache that they are copied from
    ids: Tensor  # [P, new]
    owners: Tensor  # [P, new]: a prompt that has the token; N for padding
    positions: Tensor  # [P, W]
    is_in_prompt: Tensor  # [N + 1, W], for the columns of the prompt's own pack
    slots: list[Tensor]  # for each prompt [tokens, 2]: the pack, and the column

    def visible(self, device: torch.device) -> Tensor:
        """`[P, new, W]`: what each new token attends to. Padding, too, must see something."""
        is_in_prompt, owners, positions = (
            each.to(device) for each in (self.is_in_prompt, self.owners, self.positions)
        )
        n_cached = self.sources.shape[1]
        visible = is_in_prompt[owners] & (positions[:, None] <= positions[:, n_cached:, None])
        visible.diagonal(n_cached, 1, 2).fill_(True)
        return visible


def lay_out(prompts: Sequence[list[int]], packs: Sequence[Rows], known: Sequence[Tensor]) -> Packs:
    """Lays each pack's prompts out in one sequence, with their shared tokens once.

    `known` has, for each prompt, the slots of its first tokens in an earlier cache.
    """
    trees = [_tree(prompts, rows, known) for rows in packs]
    n_cached = max(int((kinds == _CACHED).sum()) for kinds, _ in trees)
    width = n_cached + max(int((kinds != _CACHED).sum()) for kinds, _ in trees)
    sources = np.zeros((len(packs), width, 2), np.int64)
    ids, owners, positions = np.zeros((3, len(packs), width), np.int64)
    is_in_prompt, slots = np.zeros((len(prompts) + 1, width), bool), {}
    owners[:] = len(prompts)
    for pack, (kinds, paths) in enumerate(trees):
        columns = kinds.argsort(kind="stable").argsort()
        columns[kinds != _CACHED] += width - len(kinds)  # the padding goes between
        for row, path in paths.items():
            own = columns[path]
            sources[pack, own[: len(known[row])]] = known[row].numpy()
            ids[pack, own], owners[pack, own] = prompts[row], row
            positions[pack, own], is_in_prompt[row, own] = np.arange(len(own)), True
            slots[row] = torch.from_numpy(np.stack([np.full_like(own, pack), own], 1))
    arrays = sources[:, :n_cached], ids[:, n_cached:], owners[:, n_cached:], positions, is_in_prompt
    return Packs._make([*map(torch.from_numpy, arrays), [slots[row] for row in sorted(slots)]])


def _tree(
    prompts: Sequence[list[int]], rows: Rows, known: Sequence[Tensor]
) -> tuple[np.ndarray, dict[int, np.ndarray]]:
    """Numbers the tokens of a pack's trie. Gives the kind of each, and each prompt's numbers."""
    kinds: list[int] = []
    paths, before, path = {}, list[int](), np.empty(0, np.int64)
    # In sorted order, a prompt shares the most with the one before it.
    for start, row in sorted((prompts[row][:-1], row) for row in rows):
        shared, first = common_length(before, start), len(kinds)
        n_cached = max(0, len(known[row]) - shared)
        kinds += [_CACHED] * n_cached + [_NEW] * (len(start) - shared - n_cached) + [_LAST]
        path = paths[row] = np.concatenate([path[:shared], np.arange(first, len(kinds))])
        before = start
    return np.array(kinds), paths


def stem_of(prompts: Sequence[list[int]], rows: Iterable[int]) -> list[int]:
    """Gives the start that some prompts can share. Each keeps its last token to itself."""
    return common_start([prompts[row][:-1] for row in rows])


def n_tokens(prompts: Sequence[list[int]], rows: Rows, shared: int = 0) -> int:
    """Counts some prompts' tokens past the first `shared`, and those of their common start once."""
    stem = max(shared, len(stem_of(prompts, rows)))
    return stem - shared + sum(len(prompts[row]) - stem for row in rows)


def divided(prompts: Sequence[list[int]], rows: Rows) -> list[Rows]:
    """Divides the prompts about one text, if their ends alone would fill several packs."""
    stem = len(stem_of(prompts, rows))
    n_parts = max(1, n_tokens(prompts, rows, stem) // PACK_TOKENS)
    return list(chunks(rows, math.ceil(len(rows) / n_parts)))


def assign(prompts: Sequence[list[int]], groups: Sequence[Rows], shared: int) -> list[Rows]:
    """Gives the rows of each pack, with the number of packs that needs the least padding."""
    sizes = [n_tokens(prompts, rows, shared) for rows in groups]
    fewest = min(len(groups), math.ceil(sum(sizes) / max(PACK_TOKENS, *sizes)))
    by_size = sorted(zip(sizes, groups, strict=True), reverse=True)

    def into_the_emptiest(n_packs: int) -> list[tuple[int, Rows]]:
        packs: list[tuple[int, Rows]] = [(0, [])] * n_packs
        for size, rows in by_size:
            heapq.heapreplace(packs, (packs[0][0] + size, packs[0][1] + rows))
        return packs

    tried = map(into_the_emptiest, range(fewest, min(len(groups), 2 * fewest) + 1))
    return [rows for _, rows in min(tried, key=lambda packs: len(packs) * max(packs)[0])]

"""Sequence packing, prefix caching and tree attention, for causal attention models.

Short prompts are packed end to end into the sequences of a batch, which leaves little padding:

    pack 0:  | shared prefix | prompt 0 ........ | prompt 3 .. | branches of 0 and 3
    pack 1:  | shared prefix | prompt 1 ..... | prompt 2 ..... | branches of 1 and 2

Each token keeps the position that it has in its own prompt, and a mask lets it see only the
prefix and its own ancestors. A long prompt runs by itself, which needs no mask.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from semkernel._utils.iteration import common_start
from semkernel.models.forward import LayerCache, Output, additive_mask, call, layers_of, with_cache
from semkernel.models.output_head import input_device
from semkernel.scoring.paths import Request

LONGEST_MASKED = 1024  # tokens past the prefix; a mask grows with their square
_EVERYONE = -1
_PACK_TOKENS = 256  # longer packs would spend their savings on masked attention
_WORTH_A_PASS = 16  # shared tokens, over the batch, that pay for computing them on their own


class Prefix(NamedTuple):
    """The start of a prompt, with its key-value cache."""

    tokens: list[int]
    layers: list[LayerCache]


class PrefixCache:
    """The keys and values of an earlier prompt, for later ones that begin the same way."""

    def __init__(self) -> None:
        self.entry = Prefix([], [])  # replaced whole, so that threads never see half of one


class BranchingRun:
    """A shared prefix is computed once, and a branch of the label trie costs one token."""

    first_prompt: Prefix

    def __init__(
        self,
        model: Any,
        prompts: Sequence[list[int]],
        prefix: PrefixCache,
        with_hidden: bool = False,
    ) -> None:
        self._model, self._device = model, input_device(model)
        self._lengths = [len(prompt) for prompt in prompts]
        self._slots: dict[Request, int] = {}

        known, layers = prefix.entry
        common = common_start([prompt[:-1] for prompt in prompts])
        shared = len(common_start([known, common]))
        if (len(common) - shared) * (len(prompts) - 1) >= _WORTH_A_PASS:
            # From that run itself: by now the cache may hold another caller's prompt.
            shared, layers = len(common), BranchingRun(model, [common], prefix).first_prompt.layers
        if len(prompts) == 1 and len(prompts[0]) - shared > LONGEST_MASKED:
            shared = 0
        packs = _assign([length - shared for length in self._lengths])
        self._pack_of = {row: pack for pack, rows in enumerate(packs) for row in rows}
        self._cache = DynamicCache()
        for index, layer in enumerate(layers if shared else []):
            keys, values = (x[:, :, :shared].expand(len(packs), -1, -1, -1) for x in layer)
            self._cache.update(keys, values, index)

        laid_out = [_lay_out(rows, prompts, shared) for rows in packs]
        padded = pad_sequence(laid_out, batch_first=True, padding_side="left")
        owners, positions, ids = padded.unbind(-1)
        # Who may see each cached token: a row's number plus one, 0 for padding, or _EVERYONE.
        self._owners = torch.nn.functional.pad(owners, (shared, 0), value=_EVERYONE)
        visible = None
        if len(prompts) > 1 or shared:
            visible = self._seen_by(owners).tril(shared)
        output = self._forward(ids, positions, visible, max(map(len, packs)), with_hidden)
        place = {row: i - len(rows) for rows in packs for i, row in enumerate(rows)}
        rows = range(len(prompts))
        self._first = output.at([self._pack_of[row] for row in rows], [place[row] for row in rows])

        # The first prompt stays in the cache, for the next batch to share its start.
        first = layers_of(self._cache)
        if len(prompts) > 1:
            pack, own = self._pack_of[0], self._seen_by(owners.new_ones(len(packs), 1))
            kept = own[pack, 0].nonzero()[:, 0].tolist()
            first = [LayerCache(*(x[pack, None][:, :, kept] for x in layer)) for layer in first]
        prefix.entry = self.first_prompt = Prefix(prompts[0], first)

    def first(self) -> Output:
        return self._first

    def extend(self, requests: Sequence[Request]) -> Tensor:
        """A request must come in a later call than the one that is a token shorter."""
        by_pack: dict[int, list[Request]] = defaultdict(list)
        for request in requests:
            by_pack[self._pack_of[request.row]].append(request)
        start, width = self._cache.get_seq_length(), max(map(len, by_pack.values()))
        owners, positions, ids = torch.zeros(3, len(self._owners), width, dtype=torch.int64)
        visible = torch.zeros(*ids.shape, start + width, dtype=torch.bool)
        visible[..., start:] = torch.eye(width)  # so that padding, too, sees something
        for pack, branches in by_pack.items():
            for column, (row, tokens) in enumerate(branches):
                self._slots[Request(row, tokens)] = start + column
                owners[pack, column], ids[pack, column] = row + 1, tokens[-1]
                positions[pack, column] = self._lengths[row] + len(tokens) - 1
                ancestry = [self._slots[Request(row, tokens[:n])] for n in range(1, len(tokens))]
                visible[pack, column, ancestry] = True
        visible[..., : self._owners.shape[1]] = self._seen_by(owners)
        logits = self._forward(ids, positions, visible, width).logits
        packs = [self._pack_of[row] for row, _ in requests]
        return logits[packs, [self._slots[request] - start for request in requests]]

    def _seen_by(self, owners: Tensor) -> Tensor:
        """`[packs, new, prompt tokens]`, for new tokens that have these `[packs, new]` owners."""
        cached = self._owners[:, None]
        return (cached == owners[..., None]) | (cached == _EVERYONE)

    def _forward(
        self,
        ids: Tensor,
        positions: Tensor,
        visible: Tensor | None,
        n_logits: int,
        with_hidden: bool = False,
    ) -> Output:
        mask = None
        if visible is not None:
            mask = additive_mask(visible.to(self._device), self._model.dtype)
        return call(
            self._model,
            with_hidden,
            input_ids=ids.to(self._device),
            position_ids=positions.to(self._device),
            attention_mask=mask,
            logits_to_keep=n_logits,
            **with_cache(self._model, self._cache),
        )


def tokens_held(length: int, shared: int) -> int:
    """For one prompt of a batch: its own tokens, and its part of its pack's copy of the prefix."""
    own = max(1, length - shared)
    return own + shared * min(own, _PACK_TOKENS) // _PACK_TOKENS


def _assign(lengths: Sequence[int]) -> list[list[int]]:
    """The rows of each pack: the longest row first, always into the emptiest."""
    n_packs = min(len(lengths), math.ceil(sum(lengths) / max(_PACK_TOKENS, *lengths)))
    packs: list[list[int]] = [[] for _ in range(n_packs)]
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        min(packs, key=lambda rows: sum(lengths[each] for each in rows)).append(row)
    return packs


def _lay_out(rows: Sequence[int], prompts: Sequence[list[int]], shared: int) -> Tensor:
    """A pack's owners, positions and ids, `[tokens, 3]`. Last tokens go last, to meet the head."""
    places = [(row, at) for row in rows for at in range(shared, len(prompts[row]) - 1)]
    places += [(row, len(prompts[row]) - 1) for row in rows]
    return torch.tensor([(row + 1, at, prompts[row][at]) for row, at in places])

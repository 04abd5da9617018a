"""Prefix caching and tree attention, for causal attention models.

What prompts have in common is computed once: the start of them all, and a text that several are
about. A continuation costs one token.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from semkernel.models import packing
from semkernel.models.forward import Output, additive_mask, call, layers_of, with_cache
from semkernel.models.output_head import input_device
from semkernel.models.packing import Rows
from semkernel.models.prefixes import NO_PREFIXES, Prefixes
from semkernel.scoring.paths import Request

LONGEST_MASKED = 1024  # new tokens of a prompt; a mask grows with their square
_WORTH_A_PASS = 64  # tokens that a pass of its own must save


class BranchingRun:
    """Runs prompts in [packs](packing.py), and then their continuations.

    Args:
        known: what need not be computed again.
        groups: the rows about each text; by default each has its own.

    Attributes:
        held: these prompts, for a later run.
    """

    held: Prefixes

    def __init__(
        self,
        model: Any,
        prompts: Sequence[list[int]],
        known: Prefixes = NO_PREFIXES,
        groups: Sequence[Rows] | None = None,
        with_hidden: bool = False,
    ) -> None:
        self._model, self._device = model, input_device(model)
        self._lengths = [len(prompt) for prompt in prompts]
        self._columns: dict[Request, int] = {}

        groups = groups or [[row] for row in range(len(prompts))]
        parts = [packing.divided(prompts, rows) for rows in groups]
        common = packing.stem_of(prompts, range(len(prompts)))
        assigned = packing.assign(prompts, [rows for own in parts for rows in own], len(common))
        if len(prompts) > 1:
            known = self._with_stems(known, [common], [len(assigned)])
            stems = [packing.stem_of(prompts, rows) for rows in groups]
            known = self._with_stems(known, stems, list(map(len, parts)))
        slots = [known.slots_of(prompt[:-1]) for prompt in prompts]
        if len(prompts) == 1 and len(prompts[0]) - len(slots[0]) > LONGEST_MASKED:
            slots = [slots[0][:0]]  # by itself it needs no mask
        self._packs = packs = packing.lay_out(prompts, assigned, slots)
        self._pack_of = {row: pack for pack, rows in enumerate(assigned) for row in rows}

        self._cache, n_cached = DynamicCache(), packs.sources.shape[1]
        for index, layer in enumerate(known.gathered(packs.sources) if n_cached else ()):
            self._cache.update(*layer, index)
        visible = packs.visible(self._device) if len(prompts) > 1 or n_cached else None
        positions, n_logits = packs.positions[:, n_cached:], max(map(len, assigned))
        output = self._forward(packs.ids, positions, visible, n_logits, with_hidden)
        last = torch.stack([own[-1] for own in packs.slots])
        self._first = output.at(last[:, 0], last[:, 1] - packs.positions.shape[1])
        self.held = Prefixes(prompts, packs.slots, layers_of(self._cache))

    def first(self) -> Output:
        return self._first

    def extend(self, requests: Sequence[Request]) -> Tensor:
        """Gives the next logits `[requests, V]`, from one pass over a new token for each.

        A request must come after the one that is a token shorter, in this call or before.
        """
        by_pack: dict[int, list[Request]] = defaultdict(list)
        for request in requests:
            by_pack[self._pack_of[request.row]].append(request)
        start, width = self._cache.get_seq_length(), max(map(len, by_pack.values()))
        padding, sees = (len(self._lengths), 0, 0), []
        tokens = [[padding] * width for _ in self._packs.ids]
        for pack, branches in by_pack.items():
            for column, (row, path) in enumerate(branches):
                self._columns[Request(row, path)] = start + column
                tokens[pack][column] = row, path[-1], self._lengths[row] + len(path) - 1
                ancestors = (Request(row, path[: n + 1]) for n in range(len(path)))
                sees += [(pack, column, self._columns[each]) for each in ancestors]
        owners, ids, positions = torch.tensor(tokens, device="cpu").unbind(-1)
        in_prompt = self._packs.is_in_prompt[owners]
        visible = torch.nn.functional.pad(in_prompt, (0, start + width - in_prompt.shape[-1]))
        visible[torch.tensor(sees, device="cpu").unbind(-1)] = True
        visible.diagonal(start, 1, 2).fill_(True)
        logits = self._forward(ids, positions, visible.to(self._device), width).logits
        places = [(self._pack_of[each.row], self._columns[each] - start) for each in requests]
        return logits[torch.tensor(places, device=logits.device).unbind(-1)]

    def _with_stems(self, known: Prefixes, stems: list[list[int]], uses: list[int]) -> Prefixes:
        """Computes some starts first, if so many packs would each repeat them, or one is long."""
        lengths = [len(stem) - len(known.slots_of(stem)) for stem in stems]
        saved = sum(length * (n_packs - 1) for length, n_packs in zip(lengths, uses, strict=True))
        if saved < _WORTH_A_PASS and max(lengths) <= LONGEST_MASKED:
            return known
        return BranchingRun(self._model, list(filter(None, stems)), known).held

    def _forward(
        self,
        ids: Tensor,
        positions: Tensor,
        visible: Tensor | None,
        n_logits: int,
        with_hidden: bool = False,
    ) -> Output:
        ids, positions = torch.stack([ids, positions]).to(self._device)
        return call(
            self._model,
            with_hidden,
            input_ids=ids,
            position_ids=positions,
            attention_mask=None if visible is None else additive_mask(visible, self._model.dtype),
            logits_to_keep=n_logits,
            **with_cache(self._model, self._cache),
        )

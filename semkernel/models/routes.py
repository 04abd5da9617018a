"""Choosing how to run a model: by the fastest route that gives what plain passes give.

A route other than one plain pass for each sequence is taken only once it has matched those on a few
short prompts. Short prompts cannot show a window or a change of frequencies, so `architecture`
reads these from the config.
"""

import weakref
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, Literal

import torch
from torch import Tensor

from semkernel._utils.iteration import common_start
from semkernel._utils.private.torch import uncompiled
from semkernel._utils.tensors import is_out_of_memory
from semkernel.models.architecture import (
    decoder_start,
    has_adapters_by_row,
    may_mix_regimes,
    packable_length,
    position_offset,
    rope_regime,
)
from semkernel.models.branching import LONGEST_MASKED, BranchingRun
from semkernel.models.forward import Output, accepts, agree, evaluating, unwrapped
from semkernel.models.lookahead import ForkedLookAhead, ForwardPass, InPlaceLookAhead, TreeLookAhead
from semkernel.models.output_head import input_device
from semkernel.models.packing import Rows
from semkernel.models.prefixes import NO_PREFIXES, Prefixes
from semkernel.models.runs import EncoderDecoderRun, PlainRun, Run, SplitRun
from semkernel.scoring.paths import Request

Route = Literal["packed", "batched", "encoded once", "tree", "forked"]

# Any ordinary tokens, of two lengths and with a shared start.
_START = [(7 * i) % 23 + 10 for i in range(16)]
_PROMPTS = [[*_START, 41, 37, 45, 34, 48, 39], [*_START, 35, 46]]
_REQUESTS = [Request(1, (38,)), Request(0, (43,))]
_VERDICTS: weakref.WeakKeyDictionary[Any, dict[Any, bool]] = weakref.WeakKeyDictionary()


def start_run(
    model: Any,
    prompts: Sequence[list[int]],
    longest_path: int,
    known: Prefixes = NO_PREFIXES,
    groups: Sequence[Rows] | None = None,
    with_hidden: bool = False,
) -> Run:
    """Runs some prompts by the fastest proven route, so that they can then be continued.

    `known` and `groups` are as for `BranchingRun`.
    """
    if model.config.is_encoder_decoder:
        return start_run_after(model, *_for_a_decoder(model, prompts), with_hidden)
    packable = longest_packed(model, prompts, longest_path)
    if min(map(len, prompts)) > packable:
        return start_run_after(model, prompts, (), with_hidden)
    # A mask leaves out what has a pass of its own: the start of all, or of a lone text's prompts.
    longest = min(packable, len(common_start(prompts)) + LONGEST_MASKED)
    if max(map(len, prompts)) <= longest:
        return BranchingRun(model, prompts, known, groups, with_hidden)

    plain = [row for row, prompt in enumerate(prompts) if len(prompt) > packable]
    packed = [row for row, prompt in enumerate(prompts) if len(prompt) <= longest]
    alone = [[row] for row, prompt in enumerate(prompts) if longest < len(prompt) <= packable]
    parts = [rows for rows in (*alone, packed, plain) if rows]
    runs = [
        start_run(model, [prompts[row] for row in rows], longest_path, known, None, with_hidden)
        for rows in parts
    ]
    return SplitRun(parts, runs)


def longest_packed(model: Any, prompts: Sequence[list[int]], longest_path: int) -> float:
    """The most tokens with which a prompt can be packed. It is 0 if none of these can."""
    if model.config.is_encoder_decoder:
        return 0
    longest = packable_length(model) - longest_path
    return longest if any(len(x) <= longest for x in prompts) and is_proven(model, "packed") else 0


def start_run_after(
    model: Any, prompts: Sequence[list[int]], leads: Sequence[Tensor], with_hidden: bool = False
) -> Run:
    """Runs prompts unpacked, each after any lead: an encoder's input, or embeddings."""
    if model.config.is_encoder_decoder and is_proven(model, "encoded once"):
        return EncoderDecoderRun(model, prompts, leads, with_hidden)
    return PlainRun(model, prompts, leads, with_hidden, batched=is_proven(model, "batched"))


def look_ahead(
    model: Any, source: ForwardPass, n_ahead: int, longest_path: int
) -> TreeLookAhead | ForkedLookAhead | None:
    """Goes on from a pass's cache, short of its last `n_ahead` tokens. None if no route can."""
    inner = unwrapped(model)  # PEFT has put its virtual tokens into the cache already
    can_fork = not n_ahead and ForkedLookAhead.can_read(source, inner)
    if has_adapters_by_row(model):
        return InPlaceLookAhead(inner, source) if can_fork else None
    if TreeLookAhead.can_read(source):
        fits = source.cached_length() + longest_path <= packable_length(model)
        if fits and is_proven(inner, "tree"):
            return TreeLookAhead(inner, source, n_ahead)
    if can_fork and may_mix_regimes(model):
        length = source.cached_length()
        can_fork = rope_regime(model, length) == rope_regime(model, length + longest_path)
    return ForkedLookAhead(inner, source) if can_fork and is_proven(inner, "forked") else None


def is_proven(model: Any, route: Route) -> bool:
    """Whether a route gives this model's plain results. It is tried once for a dtype and device."""
    verdicts, key = _VERDICTS.setdefault(model, {}), (route, model.dtype, model.device)
    if key not in verdicts:
        verdicts[key] = _matches_plain_passes(uncompiled(model), route)
    return verdicts[key]


def _matches_plain_passes(model: Any, route: Route) -> bool:
    prompts, leads = _PROMPTS, list[Tensor]()
    if route in ("tree", "forked"):
        prompts = [prompt[-2:] for prompt in prompts]  # of one length, and within any window
    if model.config.is_encoder_decoder:
        prompts, leads = _for_a_decoder(model, prompts)
    elif route == "packed" and (excess := len(prompts[0]) + 1 - packable_length(model)) > 0:
        prompts = [prompt[int(excess) :] or [10] for prompt in prompts]
    start = prompts[0][: len(prompts[0]) // 3 + 1]  # so that a cache is gone on from
    starts: dict[Route, Callable[[], Run]] = {
        "packed": lambda: BranchingRun(model, prompts, BranchingRun(model, [start]).held),
        "batched": lambda: PlainRun(model, prompts, leads, batched=True),
        "encoded once": lambda: EncoderDecoderRun(model, prompts, leads),
        "tree": lambda: _FromCache(model, prompts, leads, TreeLookAhead),
        "forked": lambda: _FromCache(model, prompts, leads, ForkedLookAhead),
    }

    def answers(run: Run) -> Tensor:
        return torch.cat([run.first().logits, run.extend(_REQUESTS)])

    with evaluating(model):
        expected = answers(PlainRun(model, prompts, leads))
        try:
            return agree(answers(starts[route]()), expected, model)
        except Exception as error:  # a model may reject a mask or a cache in any way
            if is_out_of_memory(error):
                raise
            return False


class _FromCache:
    """Runs prompts of one length as `generate` would, and then looks ahead on their cache."""

    def __init__(
        self, model: Any, prompts: Sequence[list[int]], leads: Sequence[Tensor], kind: type
    ) -> None:
        ids = torch.tensor(prompts, device=input_device(model))
        inputs = {"input_ids": torch.stack([*leads]) if leads else ids}
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        if leads:
            inputs["decoder_input_ids"] = ids
        elif accepts(model, "position_ids"):
            inputs["position_ids"] = inputs["attention_mask"].cumsum(1) - 1 + position_offset(model)
        self._output = model(**inputs, use_cache=True)
        self.extend = kind(model, ForwardPass(inputs, self._output)).extend

    def first(self) -> Output:
        return Output(self._output.logits[:, -1], None)


def _for_a_decoder(
    model: Any, prompts: Sequence[list[int]]
) -> tuple[list[list[int]], list[Tensor]]:
    """Gives an encoder-decoder's inputs: the decoder's start tokens, and the encoder's ids."""
    ids = torch.tensor([*chain(*prompts)], device=input_device(model))
    return [[decoder_start(model)]] * len(prompts), list(ids.split(list(map(len, prompts))))

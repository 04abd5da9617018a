"""Running a model on a batch of prompts, and then on short continuations of them.

Logits are always the model's own output, so soft-capping and scaling are in them.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from semkernel._utils.iteration import chunks
from semkernel.models.architecture import rope_regime
from semkernel.models.forward import Output, accepts, call, layers_of, with_cache
from semkernel.models.output_head import input_device
from semkernel.scoring.paths import Request

_SMALLEST_PASS = 2048  # tokens. A pass of continuations holds as many as the prompts, or these.


class Run(Protocol):
    """A batch of prompts that a model has read, and can continue."""

    def first(self) -> Output:
        """Gives the logits `[B, V]`, and any hidden states `[B, d]`, after each prompt."""

    def extend(self, requests: Sequence[Request]) -> Tensor:
        """Gives the logits `[requests, V]` after each request's prompt and tokens."""


class PlainRun:
    """Works for any model, by computing each continuation from the start.

    `leads` holds what comes before each prompt: an encoder's input, or a causal model's embeddings.
    """

    def __init__(
        self,
        model: Any,
        prompts: Sequence[list[int]],
        leads: Sequence[Tensor] = (),
        with_hidden: bool = False,
        batched: bool = False,
    ) -> None:
        self._model, self._prompts, self._leads = model, prompts, leads
        self._with_hidden, self._batched = with_hidden, batched

    def first(self) -> Output:
        return self._answer(_after_each(self._prompts), self._with_hidden)

    def extend(self, requests: Sequence[Request]) -> Tensor:
        return self._answer(requests).logits

    def _answer(self, requests: Sequence[Request], with_hidden: bool = False) -> Output:
        passes = list(self._passes(requests))
        parts = [self._forward([requests[i] for i in each], with_hidden) for each in passes]
        return in_order(passes, parts)

    def _passes(self, requests: Sequence[Request]) -> Iterator[list[int]]:
        """The requests that go through the model together."""
        lengths = [self._length(*request) for request in requests]
        budget = max(len(self._prompts) * max(lengths), _SMALLEST_PASS) if self._batched else 0
        by_regime = defaultdict(list)
        for index, length in enumerate(lengths):
            by_regime[rope_regime(self._model, length)].append(index)
        for _, indices in sorted(by_regime.items()):
            yield from chunks(indices, max(1, budget // max(lengths)))

    def _length(self, row: int, tokens: Sequence[int]) -> int:
        return len(self._prompts[row]) + len(tokens) + (len(self._leads[row]) if self._leads else 0)

    def _forward(self, requests: Sequence[Request], with_hidden: bool) -> Output:
        model, device = self._model, input_device(self._model)
        sequences = [[*self._prompts[row], *tokens] for row, tokens in requests]
        joined = torch.tensor([*chain(*sequences)], dtype=torch.int64, device=device)
        rows = list(joined.split(list(map(len, sequences))))
        leads = [self._leads[row] for row, _ in requests] if self._leads else []
        inputs: dict[str, Any] = {}
        if model.config.is_encoder_decoder:
            inputs |= _inputs(leads) | {"decoder_input_ids": _pad_right(rows).rows}
        else:
            if leads:
                embed = model.get_input_embeddings()
                rows = [torch.cat([x, embed(ids)]) for x, ids in zip(leads, rows, strict=True)]
            inputs |= _inputs(rows)
            # No token sees the padding after it, and masking that would take a dense mask.
            inputs["attention_mask"].fill_(1)

        # From the end, since an adapter may put tokens of its own in front.
        lengths = torch.tensor([len(row) for row in rows], device="cpu")
        kept = last = lengths - 1 - lengths.max()
        if accepts(model, "logits_to_keep"):
            positions, kept = last.unique(return_inverse=True)
            inputs["logits_to_keep"] = positions.to(device) if len(positions) > 1 else 1
            kept = kept - len(positions)
        logits, hidden = call(model, with_hidden, use_cache=False, **inputs)
        each = torch.arange(len(rows), device="cpu")
        return Output(logits[each, kept], None if hidden is None else hidden[each, last])


class EncoderDecoderRun:
    """Runs an encoder-decoder, computing the encoder and the cross-attention cache only once."""

    def __init__(
        self,
        model: Any,
        decoded: Sequence[list[int]],
        leads: Sequence[Tensor],
        with_hidden: bool = False,
    ) -> None:
        """Runs the encoder, and the decoder up to the first token of the answer.

        `leads` go to the encoder, and `decoded` is what the decoder has so far.
        """
        inputs = _inputs(leads)
        self._model, self._mask, self._decoded = model, inputs["attention_mask"], decoded
        self._states = model.get_encoder()(**inputs).last_hidden_state
        self._cross = DynamicCache()
        output = self._forward(_after_each(decoded), self._cross, with_hidden)
        self._first = output.at(range(len(decoded)), [len(each) - 1 for each in decoded])

    def first(self) -> Output:
        return self._first

    def extend(self, requests: Sequence[Request]) -> Tensor:
        """Gives the next logits. A request that begins another is answered on the way to that."""
        answered_by: dict[Request, Request] = {}
        for request in sorted(requests, key=lambda each: -len(each.tokens)):
            for n in () if request in answered_by else range(len(request.tokens) + 1):
                answered_by.setdefault(Request(request.row, request.tokens[:n]), request)
        on_the_way = defaultdict(list)
        for index, request in enumerate(requests):
            on_the_way[answered_by[request]].append(index)

        longest = sorted(on_the_way, key=lambda each: len(each.tokens))  # for less padding
        places, parts, (n_rows, length) = [], [], self._mask.shape
        for part in chunks(longest, max(n_rows, min(8, _SMALLEST_PASS // length))):
            rows, cross = self._rows_of(part), DynamicCache()
            for index, layer in enumerate(layers_of(self._cross)):
                keys, values = (x[rows.to(x.device)] for x in layer)
                cross.update(keys, values, index)
            places.append([index for each in part for index in on_the_way[each]])
            sequences = [number for number, each in enumerate(part) for _ in on_the_way[each]]
            ends = [len(self._sequence(requests[index])) - 1 for index in places[-1]]
            parts.append(self._forward(part, cross).at(sequences, ends))
        return in_order(places, parts).logits

    def _rows_of(self, requests: Sequence[Request]) -> Tensor:
        return torch.tensor([request.row for request in requests], device=self._mask.device)

    def _sequence(self, request: Request) -> list[int]:
        return [*self._decoded[request.row], *request.tokens]

    def _forward(
        self, requests: Sequence[Request], cross: DynamicCache, with_hidden: bool = False
    ) -> Output:
        rows = self._rows_of(requests)
        ids = [torch.tensor(self._sequence(x), device="cpu") for x in requests]
        return call(
            self._model,
            with_hidden,
            encoder_outputs=BaseModelOutput(last_hidden_state=self._states[rows]),
            attention_mask=self._mask[rows],
            decoder_input_ids=_pad_right(ids).rows.to(self._mask.device),
            **with_cache(self._model, EncoderDecoderCache(DynamicCache(), cross)),
        )


class SplitRun:
    """A batch whose rows are divided among several runs."""

    def __init__(self, groups: Sequence[list[int]], runs: Sequence[Run]) -> None:
        self._groups, self._runs = groups, runs

    def first(self) -> Output:
        return in_order(self._groups, [run.first() for run in self._runs])

    def extend(self, requests: Sequence[Request]) -> Tensor:
        places, parts = [], []
        for rows, run in zip(self._groups, self._runs, strict=True):
            if own := [i for i, request in enumerate(requests) if request.row in rows]:
                asked = [Request(rows.index(requests[i].row), requests[i].tokens) for i in own]
                places.append(own)
                parts.append(Output(run.extend(asked), None))
        return in_order(places, parts).logits


def in_order(places: Sequence[list[int]], parts: Sequence[Output]) -> Output:
    """Joins outputs whose rows belong at `places`."""
    if len(parts) == 1 and places[0] == sorted(places[0]):
        return parts[0]
    back = torch.tensor([*chain(*places)], device="cpu").argsort()
    hidden = [part.hidden for part in parts if part.hidden is not None]
    logits = torch.cat([part.logits for part in parts])
    return Output(logits[back], torch.cat(hidden)[back] if hidden else None)


def _after_each(prompts: Sequence[list[int]]) -> list[Request]:
    return [Request(row, ()) for row in range(len(prompts))]


def _inputs(rows: Sequence[Tensor]) -> dict[str, Tensor]:
    padded, mask = _pad_right(rows)
    return {"inputs_embeds" if padded.dim() == 3 else "input_ids": padded, "attention_mask": mask}


class _Padded(NamedTuple):
    rows: Tensor
    mask: Tensor


def _pad_right(rows: Sequence[Tensor]) -> _Padded:
    ones = [torch.ones(len(row), dtype=torch.int64, device=row.device) for row in rows]
    return _Padded(pad_sequence(list(rows), batch_first=True), pad_sequence(ones, batch_first=True))

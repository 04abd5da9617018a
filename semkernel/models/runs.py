"""Running a model on a batch of prompts, and then on short continuations of them.

Logits are always the model's own output, so soft-capping and scaling are in them.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from semkernel._utils.iteration import chunks
from semkernel.models.forward import Output, accepts, call, layers_of, with_cache
from semkernel.models.output_head import input_device
from semkernel.models.packing import BranchingRun, PrefixCache, can_branch
from semkernel.scoring.paths import Request

_SMALLEST_PASS = 8  # continuations run as many at once as there are prompts, or this many


class Run(Protocol):
    def first(self) -> Output:
        """`[B, V]` and `[B, d]`, after each prompt."""

    def extend(self, requests: Sequence[Request]) -> Tensor:
        """`[requests, V]`, after each request's prompt and tokens."""


def start_run(
    model: Any,
    prompts: Sequence[list[int]],
    longest_path: int,
    prefix: PrefixCache | None = None,
    with_hidden: bool = False,
) -> Run:
    if model.config.is_encoder_decoder:
        device = input_device(model)
        ids, mask = pad_right([torch.tensor(prompt, device=device) for prompt in prompts])
        start = [[model.generation_config.decoder_start_token_id]] * len(ids)
        inputs = {"input_ids": ids, "attention_mask": mask}
        return EncoderDecoderRun(model, inputs, start, with_hidden)
    if can_branch(model, max(map(len, prompts)) + longest_path):
        return BranchingRun(model, prompts, prefix or PrefixCache(), with_hidden)
    return PlainRun(model, prompts, with_hidden=with_hidden)


@contextlib.contextmanager
def without_dropout(model: Any) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


class EncoderDecoderRun:
    """The encoder runs once, and so does each layer's projection of its states."""

    def __init__(
        self,
        model: Any,
        inputs: dict[str, Tensor],
        decoded: Sequence[list[int]],
        with_hidden: bool = False,
    ) -> None:
        """`inputs` go to the encoder, and `decoded` is what the decoder has so far."""
        self._model, self._mask, self._decoded = model, inputs["attention_mask"], decoded
        self._states = model.get_encoder()(**inputs).last_hidden_state
        self._cross = DynamicCache()
        requests = [Request(row, ()) for row in range(len(decoded))]
        self._first = self._forward(requests, self._cross, with_hidden)

    def first(self) -> Output:
        return self._first

    def extend(self, requests: Sequence[Request]) -> Tensor:
        parts = []
        for part in chunks(requests, max(len(self._decoded), _SMALLEST_PASS)):
            rows, cross = [request.row for request in part], DynamicCache()
            for index, layer in enumerate(layers_of(self._cross)):
                cross.update(layer.keys[rows], layer.values[rows], index)
            parts.append(self._forward(part, cross).logits)
        return torch.cat(parts)

    def _forward(
        self, requests: Sequence[Request], cross: DynamicCache, with_hidden: bool = False
    ) -> Output:
        rows = [request.row for request in requests]
        ids = [torch.tensor([*self._decoded[row], *tokens]) for row, tokens in requests]
        output = call(
            self._model,
            with_hidden,
            encoder_outputs=BaseModelOutput(last_hidden_state=self._states[rows]),
            attention_mask=self._mask[rows],
            decoder_input_ids=pad_right(ids).rows.to(self._mask.device),
            **with_cache(self._model, EncoderDecoderCache(DynamicCache(), cross)),
        )
        return output.at(range(len(ids)), [len(each) - 1 for each in ids])


class PlainRun:
    """Works for any causal model, by computing each continuation from the start.

    `vectors` holds, for each row, embeddings that precede its tokens.
    """

    def __init__(
        self,
        model: Any,
        prompts: Sequence[list[int]],
        vectors: Sequence[Tensor] | None = None,
        with_hidden: bool = False,
    ) -> None:
        self._model, self._prompts, self._vectors = model, prompts, vectors
        self._with_hidden = with_hidden

    def first(self) -> Output:
        requests = [Request(row, ()) for row in range(len(self._prompts))]
        return self._forward(requests, self._with_hidden)

    def extend(self, requests: Sequence[Request]) -> Tensor:
        parts = chunks(requests, max(len(self._prompts), _SMALLEST_PASS))
        return torch.cat([self._forward(part).logits for part in parts])

    def _forward(self, requests: Sequence[Request], with_hidden: bool = False) -> Output:
        model, device = self._model, input_device(self._model)
        rows = [
            torch.tensor([*self._prompts[row], *tokens], dtype=torch.int64, device=device)
            for row, tokens in requests
        ]
        vectors = [self._vectors[row] for row, _ in requests] if self._vectors else []
        inputs: dict[str, Any] = {"use_cache": False}
        # Padding on the right cannot change what comes before it, whatever the architecture.
        if vectors:
            embed = model.get_input_embeddings()
            rows = [torch.cat([lead, embed(ids)]) for lead, ids in zip(vectors, rows, strict=True)]
            inputs["inputs_embeds"], inputs["attention_mask"] = pad_right(rows)
        else:
            inputs["input_ids"], inputs["attention_mask"] = pad_right(rows)

        last = torch.tensor([len(row) - 1 for row in rows])
        kept = last
        if accepts(model, "logits_to_keep"):
            positions, kept = last.unique(return_inverse=True)
            inputs["logits_to_keep"] = positions.to(device)
        logits, hidden = call(model, with_hidden, **inputs)
        each = torch.arange(len(rows))
        return Output(logits[each, kept], None if hidden is None else hidden[each, last])


class _Padded(NamedTuple):
    rows: Tensor
    mask: Tensor


def pad_right(rows: Sequence[Tensor]) -> _Padded:
    ones = [torch.ones(len(row), dtype=torch.int64, device=row.device) for row in rows]
    return _Padded(pad_sequence(list(rows), batch_first=True), pad_sequence(ones, batch_first=True))

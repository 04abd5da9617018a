"""Running a model on a batch of prompts, and then on short continuations of them.

Logits are always the model's own output, so soft-capping and scaling are in them.
"""

import contextlib
import inspect
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from semkernel._utils.iteration import chunks
from semkernel.models.output_head import input_device
from semkernel.scoring.paths import Request

_EVERYONE = -1
_LANE_TOKENS = 256  # longer lanes would spend their savings on masked attention
_SMALLEST_PASS = 8  # continuations run as many at once as there are prompts, or this many
_WORTH_A_PASS = 16  # shared tokens, over the batch, that pay for computing them on their own


class Run(Protocol):
    def logits(self) -> Tensor:
        """`[B, V]`, after each prompt."""

    def extend(self, requests: Sequence[Request]) -> Tensor: ...


class PrefixCache:
    """The keys and values of an earlier prompt, for later ones that begin the same way."""

    def __init__(self) -> None:
        self.entry: tuple[list[int], list[tuple[Tensor, Tensor]]] = [], []


def start_run(
    model: Any, prompts: Sequence[list[int]], longest_path: int, prefix: PrefixCache | None = None
) -> Run:
    if model.config.is_encoder_decoder:
        device = input_device(model)
        ids, mask = _pad_right([torch.tensor(prompt, device=device) for prompt in prompts])
        start = [[model.generation_config.decoder_start_token_id]] * len(ids)
        return EncoderDecoderRun(model, {"input_ids": ids, "attention_mask": mask}, start)
    if _can_branch(model, max(map(len, prompts)) + longest_path):
        return BranchingRun(model, prompts, prefix or PrefixCache())
    return PlainRun(model, prompts)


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

    def __init__(self, model: Any, inputs: dict[str, Tensor], decoded: Sequence[list[int]]) -> None:
        """`inputs` go to the encoder, and `decoded` is what the decoder has so far."""
        self._model, self._mask, self._decoded = model, inputs["attention_mask"], decoded
        self._states = model.get_encoder()(**inputs).last_hidden_state
        self._cross = DynamicCache()
        self._logits = self._forward([(row, ()) for row in range(len(decoded))], self._cross)

    def logits(self) -> Tensor:
        return self._logits

    def extend(self, requests: Sequence[Request]) -> Tensor:
        parts = []
        for part in chunks(requests, max(len(self._decoded), _SMALLEST_PASS)):
            rows, cross = [row for row, _ in part], DynamicCache()
            for index, (keys, values) in enumerate(_layers_of(self._cross)):
                cross.update(keys[rows], values[rows], index)
            parts.append(self._forward(part, cross))
        return torch.cat(parts)

    def _forward(self, requests: Sequence[Request], cross: DynamicCache) -> Tensor:
        rows = [row for row, _ in requests]
        ids = [torch.tensor([*self._decoded[row], *tokens]) for row, tokens in requests]
        logits: Tensor = self._model(
            encoder_outputs=BaseModelOutput(last_hidden_state=self._states[rows]),
            attention_mask=self._mask[rows],
            decoder_input_ids=_pad_right(ids)[0].to(self._mask.device),
            **_with_cache(self._model, EncoderDecoderCache(DynamicCache(), cross)),
        ).logits
        return logits[range(len(ids)), [len(each) - 1 for each in ids]]


class PlainRun:
    """Works for any causal model, by computing each continuation from the start.

    `vectors` holds, for each row, embeddings that precede its tokens.
    """

    def __init__(
        self, model: Any, prompts: Sequence[list[int]], vectors: Sequence[Tensor] | None = None
    ) -> None:
        self._model, self._prompts, self._vectors = model, prompts, vectors

    def logits(self) -> Tensor:
        return self.extend([(row, ()) for row in range(len(self._prompts))])

    def extend(self, requests: Sequence[Request]) -> Tensor:
        parts = chunks(requests, max(len(self._prompts), _SMALLEST_PASS))
        return torch.cat([self._forward(part) for part in parts])

    def _forward(self, requests: Sequence[Request]) -> Tensor:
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
            inputs["inputs_embeds"], inputs["attention_mask"] = _pad_right(rows)
        else:
            inputs["input_ids"], inputs["attention_mask"] = _pad_right(rows)

        last = torch.tensor([len(row) - 1 for row in rows])
        if _accepts(model, "logits_to_keep"):
            positions, last = last.unique(return_inverse=True)
            inputs["logits_to_keep"] = positions.to(device)
        logits: Tensor = model(**inputs).logits
        return logits[torch.arange(len(rows)), last]


class BranchingRun:
    """For attention models: a shared prefix is computed once, and a branch costs one token.

    Short prompts are packed side by side into lanes, and so are their branches, which leaves
    little padding. A mask lets each token see only the prefix and its own ancestors.
    """

    def __init__(self, model: Any, prompts: Sequence[list[int]], prefix: PrefixCache) -> None:
        self._model, self._device = model, input_device(model)
        self._lengths = [len(prompt) for prompt in prompts]
        self._slots: dict[Request, int] = {}

        known, layers = prefix.entry
        common = _common_start([prompt[:-1] for prompt in prompts])
        shared = len(_common_start([known, common]))
        if (len(common) - shared) * (len(prompts) - 1) >= _WORTH_A_PASS:
            BranchingRun(model, [common], prefix)
            shared, layers = len(common), prefix.entry[1]
        lanes = _pack([length - shared for length in self._lengths])
        self._lane_of = {row: lane for lane, rows in enumerate(lanes) for row in rows}
        self._cache = DynamicCache()
        for index, layer in enumerate(layers if shared else []):
            keys, values = (x[:, :, :shared].expand(len(lanes), -1, -1, -1) for x in layer)
            self._cache.update(keys, values, index)

        laid_out = [_lay_out(rows, prompts, shared) for rows in lanes]
        padded = pad_sequence(laid_out, batch_first=True, padding_side="left")
        owners, positions, ids = padded.unbind(-1)
        # Who may see each cached token: a row's number plus one, 0 for padding, or _EVERYONE.
        self._owners = torch.nn.functional.pad(owners, (shared, 0), value=_EVERYONE)
        earlier = torch.ones(owners.shape[1], self._owners.shape[1], dtype=torch.bool).tril(shared)
        logits = self._forward(
            ids, positions, self._seen_by(owners) & earlier, max(map(len, lanes))
        )
        place = {row: i - len(rows) for rows in lanes for i, row in enumerate(rows)}
        rows = range(len(prompts))
        self._logits = logits[[self._lane_of[row] for row in rows], [place[row] for row in rows]]

        lane, own = self._lane_of[0], self._seen_by(owners.new_ones(len(lanes), 1))
        kept = own[lane, 0].nonzero()[:, 0].tolist()
        first = [
            (k[lane, None][:, :, kept], v[lane, None][:, :, kept])
            for k, v in _layers_of(self._cache)
        ]
        prefix.entry = prompts[0], first

    def logits(self) -> Tensor:
        return self._logits

    def extend(self, requests: Sequence[Request]) -> Tensor:
        """A request must come in a later call than the one that is a token shorter."""
        by_lane: dict[int, list[Request]] = defaultdict(list)
        for request in requests:
            by_lane[self._lane_of[request[0]]].append(request)
        start, width = self._cache.get_seq_length(), max(map(len, by_lane.values()))
        owners, positions, ids = torch.zeros(3, len(self._owners), width, dtype=torch.int64)
        visible = torch.zeros(*ids.shape, start + width, dtype=torch.bool)
        visible[..., start:] = torch.eye(width)  # so that padding, too, sees something
        for lane, branches in by_lane.items():
            for column, (row, tokens) in enumerate(branches):
                self._slots[row, tokens] = start + column
                owners[lane, column], ids[lane, column] = row + 1, tokens[-1]
                positions[lane, column] = self._lengths[row] + len(tokens) - 1
                ancestry = [self._slots[row, tokens[:n]] for n in range(1, len(tokens))]
                visible[lane, column, ancestry] = True
        visible[..., : self._owners.shape[1]] = self._seen_by(owners)
        logits = self._forward(ids, positions, visible, width)
        lanes = [self._lane_of[row] for row, _ in requests]
        return logits[lanes, [self._slots[request] - start for request in requests]]

    def _seen_by(self, owners: Tensor) -> Tensor:
        """`[lanes, new, prompt tokens]`, for new tokens that have these `[lanes, new]` owners."""
        cached = self._owners[:, None]
        return (cached == owners[..., None]) | (cached == _EVERYONE)

    def _forward(self, ids: Tensor, positions: Tensor, visible: Tensor, n_logits: int) -> Tensor:
        dtype, hidden = self._model.dtype, ~visible.to(self._device)[:, None]
        mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min)
        logits: Tensor = self._model(
            input_ids=ids.to(self._device),
            position_ids=positions.to(self._device),
            attention_mask=mask,
            logits_to_keep=n_logits,
            **_with_cache(self._model, self._cache),
        ).logits
        return logits


def _pack(lengths: Sequence[int]) -> list[list[int]]:
    """The rows of each lane: the longest row first, always into the emptiest lane."""
    n_lanes = min(len(lengths), math.ceil(sum(lengths) / max(_LANE_TOKENS, *lengths)))
    lanes: list[list[int]] = [[] for _ in range(n_lanes)]
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        min(lanes, key=lambda rows: sum(lengths[each] for each in rows)).append(row)
    return lanes


def _lay_out(rows: Sequence[int], prompts: Sequence[list[int]], shared: int) -> Tensor:
    """A lane's owners, positions and ids, `[tokens, 3]`. Last tokens go last, to meet the head."""
    places = [(row, at) for row in rows for at in range(shared, len(prompts[row]) - 1)]
    places += [(row, len(prompts[row]) - 1) for row in rows]
    return torch.tensor([(row + 1, at, prompts[row][at]) for row, at in places])


def _can_branch(model: Any, length: int) -> bool:
    """Whether the model attends by mask and position ids alone: no recurrence, window or ALiBi."""
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    return (
        getattr(model, "_supports_attention_backend", False)
        and not getattr(model, "_is_stateful", False)
        and config._attn_implementation in ("sdpa", "eager")
        and kinds <= {"full_attention", "sliding_attention"}
        and (getattr(config, "sliding_window", None) or length) >= length
        and _accepts(model, "position_ids")
        and _accepts(model, "logits_to_keep")
    )


def _accepts(model: Any, argument: str) -> bool:
    model = getattr(model, "_orig_mod", model)  # under torch.compile
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # under PEFT
    return argument in inspect.signature(model.forward).parameters


def _with_cache(model: Any, cache: Any) -> dict[str, Any]:
    return {"use_cache": True, "cache" if _accepts(model, "cache") else "past_key_values": cache}


def _layers_of(cache: Any) -> list[tuple[Tensor, Tensor]]:
    return [(layer.keys, layer.values) for layer in cache.layers]


def _common_start(rows: Sequence[list[int]]) -> list[int]:
    columns = takewhile(lambda column: len(set(column)) == 1, zip(*rows, strict=False))
    return [column[0] for column in columns]


def _pad_right(rows: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    ones = [torch.ones(len(row), dtype=torch.int64, device=row.device) for row in rows]
    return pad_sequence(list(rows), batch_first=True), pad_sequence(ones, batch_first=True)

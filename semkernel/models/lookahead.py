"""Trying continuations on the cache of somebody else's forward pass, which is left as it was."""

import copy
import weakref
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, DynamicLayer, EncoderDecoderCache, StaticLayer
from transformers.cache_utils import DynamicSlidingWindowLayer, StaticSlidingWindowLayer
from transformers.modeling_outputs import BaseModelOutput

from semkernel._utils.iteration import chunks
from semkernel.models.forward import Output, accepts, additive_mask, with_cache
from semkernel.models.output_head import input_device
from semkernel.models.runs import in_order
from semkernel.scoring.paths import Request
from semkernel.scoring.trie import Tokens

_PLAIN_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer, StaticLayer, StaticSlidingWindowLayer)
_PER_TOKEN_MASKS = ("cross_attention_mask", "image_attention_mask")  # of Mllama and IDEFICS
_FEWEST_FORKS = 8  # in a pass. With more rows it has half as many, which bounds the cache's copy.


class ForwardPass:
    """A record of a forward pass, from which to continue. Large things are held weakly."""

    def __init__(self, inputs: Mapping[str, Any], output: Mapping[str, Any]) -> None:
        self.is_causal = "decoder_input_ids" not in inputs
        self.n_rows, self.n_logits = output["logits"].shape[:2]
        self.tokens = inputs.get("input_ids" if self.is_causal else "decoder_input_ids")
        self.mask, self.positions = inputs.get("attention_mask"), inputs.get("position_ids")
        caches = [(name, x) for name, x in output.items() if isinstance(x, Cache)]
        has_other_masks = any(inputs.get(name) is not None for name in _PER_TOKEN_MASKS)
        if has_other_masks or output["logits"].requires_grad:  # whose tensors cannot be copied
            caches = []
        self.cache_name = caches[0][0] if caches else ""
        self._cache = weakref.ref(caches[0][1]) if caches else None
        states = output.get("encoder_last_hidden_state")
        self._encoder_states = None if states is None else weakref.ref(states)

    @property
    def cache(self) -> Any:
        return self._cache and self._cache()

    @property
    def encoder_states(self) -> Tensor | None:
        return self._encoder_states() if self._encoder_states else None

    @property
    def plain_mask(self) -> Tensor | None:
        """The mask, if it is `[B, length]`."""
        return self.mask if isinstance(self.mask, Tensor) and self.mask.dim() == 2 else None

    def cached_length(self) -> int:
        return -1 if (cache := self.cache) is None else int(cache.get_seq_length())

    def has_read(self, input_ids: Tensor, n_ahead: int) -> bool:
        """Whether it was fed the end of these rows, and then so many more tokens."""
        if self.tokens is None:  # it was fed embeddings
            return True
        fed = self.tokens[:, : self.tokens.shape[1] - n_ahead]
        return fed.equal(input_ids[:, -fed.shape[1] :].to(fed))


class TreeLookAhead:
    """Runs a row's continuations in one pass, where each sees the prompt and its ancestors.

    It is for causal attention models, and copies no more than one layer of the cache at a time.
    """

    def __init__(self, model: Any, source: ForwardPass, n_ahead: int = 0) -> None:
        self._model, self._device, self._cache = model, input_device(model), source.cache
        self._length = source.cached_length() - n_ahead
        n_rows = source.n_rows
        self._is_real = _real_tokens(source.mask, n_rows, self._length).to(self._device)
        last = torch.full((n_rows,), self._length - 1)
        if source.positions is not None:
            last = source.positions[:, -1 - n_ahead].expand(n_rows)
        self._last_positions = last.to(self._device)

    @staticmethod
    def can_read(source: ForwardPass) -> bool:
        cache, mask, positions = source.cache, source.mask, source.positions
        return (
            source.is_causal
            and cache is not None
            and not cache.offloading
            and all(type(layer) in _PLAIN_LAYERS for layer in cache.layers)
            and (positions is None or positions.dim() == 2)
            and isinstance(_any_layers(mask), Tensor | None)
        )

    def extend(self, requests: Sequence[Request]) -> Tensor:
        by_row = defaultdict(list)
        for row, tokens in requests:
            by_row[row].append(tokens)
        # A row with more than its share takes several sequences, so that few logits are padding's.
        width = -(-len(requests) // len(by_row))
        packs = [(row, some) for row, own in by_row.items() for some in chunks(own, width)]
        logits = self._forward([row for row, _ in packs], [some for _, some in packs], width)
        places = {
            (row, tokens): (pack, column - len(some))
            for pack, (row, some) in enumerate(packs)
            for column, tokens in enumerate(some)
        }
        return logits[tuple(torch.tensor([places[each] for each in requests]).T)]

    def _forward(self, rows: list[int], packs: list[list[Tokens]], width: int) -> Tensor:
        """Gives logits `[packs, width, V]`. A pack holds padding, ancestors, then requests."""
        trees = [[*sorted(_ancestors(pack) - {*pack}), *pack] for pack in packs]
        size = max(map(len, trees))
        ids, depths = torch.zeros(2, len(trees), size, dtype=torch.int64)
        sees = torch.eye(size, dtype=torch.bool).repeat(len(trees), 1, 1)
        for pack, tree in enumerate(trees):
            columns = {tokens: column for column, tokens in enumerate(tree, size - len(tree))}
            for tokens, column in columns.items():
                ids[pack, column], depths[pack, column] = tokens[-1], len(tokens)
                sees[pack, column, [columns[each] for each in _ancestors([tokens])]] = True
        prompt = self._is_real[rows, None].expand(-1, size, -1)
        visible = torch.cat([prompt, sees.to(self._device)], -1)
        cache, is_all = DynamicCache(), rows == list(range(len(self._is_real)))
        cache.layers[:] = (
            _BorrowedLayer(layer, slice(None) if is_all else rows, self._length)
            for layer in self._cache.layers
        )
        return self._model(
            input_ids=ids.to(self._device),
            position_ids=self._last_positions[rows, None] + depths.to(self._device),
            attention_mask=additive_mask(visible, self._model.dtype),
            logits_to_keep=width,
            **with_cache(self._model, cache),
        ).logits


class _BorrowedLayer(DynamicLayer):
    """Lets new tokens attend to some rows of another cache's layer, and stores nothing."""

    keys: Any
    values: Any

    def __init__(self, layer: Any, rows: list[int] | slice, length: int) -> None:
        super().__init__()
        self._rows, self.is_initialized = rows, layer.is_initialized
        if layer.is_initialized:
            self.keys, self.values = layer.keys[:, :, :length], layer.values[:, :, :length]

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        return (
            torch.cat([self.keys[self._rows], key_states], -2),
            torch.cat([self.values[self._rows], value_states], -2),
        )


class ForkedLookAhead:
    """Runs each continuation on its own copy of its row's cache, as a beam does.

    So it suits windows, recurrent layers and encoder-decoders, at a pass for each token.
    """

    def __init__(self, model: Any, source: ForwardPass) -> None:
        self._model, self._source, self._device = model, source, input_device(model)
        self._cache, self._encoder_states = source.cache, source.encoder_states

    @staticmethod
    def can_read(source: ForwardPass, model: Any) -> bool:
        # A model that works its positions out by itself may keep an offset for each row.
        has_positions = source.positions is not None or not accepts(model, "position_ids")
        return (
            (has_positions if source.is_causal else source.encoder_states is not None)
            and (source.mask is None or source.plain_mask is not None)
            and all(
                type(each) is DynamicCache and not each.offloading for each in _parts(source.cache)
            )
        )

    def extend(self, requests: Sequence[Request]) -> Tensor:
        by_length = defaultdict(list)
        for index, request in enumerate(requests):
            by_length[len(request.tokens)].append(index)
        size = max(_FEWEST_FORKS, len({request.row for request in requests}) // 2)
        passes = [some for alike in by_length.values() for some in chunks(alike, size)]
        return in_order(passes, [self._decode([requests[i] for i in x]) for x in passes]).logits

    def _decode(self, requests: Sequence[Request]) -> Output:
        source, rows = self._source, [request.row for request in requests]
        inputs: dict[str, Any] = {"use_cache": True, source.cache_name: self._fork(rows)}
        mask = None if source.mask is None else source.mask[rows]
        if self._encoder_states is not None:
            encoded = BaseModelOutput(last_hidden_state=self._encoder_states[rows])
            inputs |= {"encoder_outputs": encoded, "attention_mask": mask}
        ids = torch.tensor([request.tokens for request in requests], device=self._device)
        for depth, tokens in enumerate(ids.split(1, dim=1), 1):
            inputs["input_ids" if source.is_causal else "decoder_input_ids"] = tokens
            # A purely recurrent model takes no mask once it has a state.
            if source.is_causal and mask is not None and not all(self._cache.is_linear):
                inputs["attention_mask"] = torch.nn.functional.pad(mask, (0, depth), value=1)
            if source.is_causal and source.positions is not None:
                last = source.positions[..., -1:]  # [B, 1]; with images [axes, B, 1]
                inputs["position_ids"] = last[..., rows if last.shape[-2] > 1 else [0], :] + depth
            logits = self._model(**inputs).logits
        return Output(logits[:, -1], None)

    def _fork(self, rows: list[int]) -> Any:
        # Keys and values are shared until `reorder_cache` replaces them with the rows' copies.
        layers = [layer for each in _parts(self._cache) for layer in each.layers]
        large = [getattr(layer, name, None) for layer in layers for name in ("keys", "values")]
        fork = copy.deepcopy(self._cache, {id(x): x for x in large if x is not None})
        fork.reorder_cache(torch.tensor(rows, device=self._device))
        return fork


class InPlaceLookAhead(ForkedLookAhead):
    """Runs continuations with every row in its place, for adapters that are chosen by row."""

    def extend(self, requests: Sequence[Request]) -> Tensor:
        turns: dict[tuple[int, int], list[int]] = defaultdict(list)
        n_taken: Counter[tuple[int, int]] = Counter()
        for index, (row, tokens) in enumerate(requests):
            n_taken[row, len(tokens)] += 1
            turns[n_taken[row, len(tokens)], len(tokens)].append(index)
        parts = []
        for (_, length), indices in turns.items():
            own = dict(requests[index] for index in indices)
            batch = [
                Request(row, own.get(row, (0,) * length)) for row in range(self._source.n_rows)
            ]
            parts.append(Output(self._decode(batch).logits[list(own)], None))
        return in_order(list(turns.values()), parts).logits


def _parts(cache: Any) -> list[Any]:
    if isinstance(cache, EncoderDecoderCache):
        return [cache.self_attention_cache, cache.cross_attention_cache]
    return [cache]


def _ancestors(paths: Sequence[Tokens]) -> set[Tokens]:
    return {tokens[:n] for tokens in paths for n in range(1, len(tokens))}


def _any_layers(mask: Any) -> Any:
    """Picks one layer's mask, if a static cache has several. Within a window they agree."""
    return next(iter(mask.values())) if isinstance(mask, dict) else mask


def _real_tokens(mask: Any, n_rows: int, length: int) -> Tensor:
    """`[B, length]`: the cached tokens that are not padding."""
    if (mask := _any_layers(mask)) is None:
        return torch.ones(n_rows, length, dtype=torch.bool)
    if mask.dim() == 4:  # what the last token could see
        mask = mask[:, 0, -1] == 0 if mask.is_floating_point() else mask[:, 0, -1]
    return mask[:, :length].bool().expand(n_rows, -1)

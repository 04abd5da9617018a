"""What a model's `forward` takes and gives, and what its key-value cache holds."""

import inspect
from typing import Any, NamedTuple

from torch import Tensor

from semkernel._utils.private.torch import uncompiled


class LayerCache(NamedTuple):
    keys: Tensor  # [B, attention heads, tokens, width]
    values: Tensor


class Output(NamedTuple):
    logits: Tensor  # [..., V]
    hidden: Tensor | None  # [..., d], the last layer's states, if they were asked for

    def at(self, rows: Any, positions: Any) -> "Output":
        """If only the last logits were kept, `positions` must count from the end."""
        hidden = self.hidden
        return Output(
            self.logits[rows, positions], None if hidden is None else hidden[rows, positions]
        )


def call(model: Any, with_hidden: bool, **inputs: Any) -> Output:
    if not with_hidden:
        return Output(model(**inputs).logits, None)
    output = model(**inputs, output_hidden_states=True)
    layers = output.decoder_hidden_states if "decoder_input_ids" in inputs else output.hidden_states
    return Output(output.logits, layers[-1])


def accepts(model: Any, argument: str) -> bool:
    model = uncompiled(model)
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # under PEFT
    return argument in inspect.signature(model.forward).parameters


def with_cache(model: Any, cache: Any) -> dict[str, Any]:
    return {"use_cache": True, "cache" if accepts(model, "cache") else "past_key_values": cache}


def layers_of(cache: Any) -> list[LayerCache]:
    return [LayerCache(layer.keys, layer.values) for layer in cache.layers]

"""What a model's `forward` takes, and what its key-value cache holds."""

import inspect
from typing import Any, NamedTuple

from torch import Tensor

from semkernel._utils.private.torch import uncompiled


class LayerCache(NamedTuple):
    keys: Tensor  # [B, attention heads, tokens, width]
    values: Tensor


def accepts(model: Any, argument: str) -> bool:
    model = uncompiled(model)
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # under PEFT
    return argument in inspect.signature(model.forward).parameters


def with_cache(model: Any, cache: Any) -> dict[str, Any]:
    return {"use_cache": True, "cache" if accepts(model, "cache") else "past_key_values": cache}


def layers_of(cache: Any) -> list[LayerCache]:
    return [LayerCache(layer.keys, layer.values) for layer in cache.layers]

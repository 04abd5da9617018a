"""Reading the output embeddings from a model's safetensors, and nothing else of it."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from semkernel._utils.hub import file_if_any
from semkernel.errors import InputError

_FORMER_NAMES = (["embed_out", "weight"],)  # of GPT-NeoX's head


def read_output_embeddings(name: str, outline: Any) -> Tensor:
    """Reads the head's `[V, d]` weights. Of a sharded model, only their shard is fetched.

    `outline` is the model without weights, which knows what its head is called and is tied to.
    """
    shard = "model.safetensors"
    if index := file_if_any(name, "model.safetensors.index.json"):
        shard_of = json.loads(Path(index).read_text())["weight_map"]
        shard = shard_of[_head_among(shard_of, name, outline)]
    if (path := file_if_any(name, shard)) is None:
        raise InputError(f"{name!r} has no {shard}; name the model that the server's was made from")
    with safe_open(path, "pt") as file:
        head: Tensor = file.get_tensor(_head_among(file.keys(), name, outline))
    if not head.is_floating_point() or head.itemsize < 2:
        raise InputError(f"the head of {name!r} is quantised; name the model that it was made from")
    if head.shape != outline.get_output_embeddings().weight.shape:
        raise InputError(f"the head in the safetensors of {name!r} does not fit its config")
    return head


def _head_among(keys: Collection[str], name: str, outline: Any) -> str:
    """Finds the head's key by its last two parts, as outer modules get renamed between releases."""
    weight = outline.get_output_embeddings().weight
    names = [n for n, each in outline.named_parameters(remove_duplicate=False) if each is weight]
    for ending in (*(n.split(".")[-2:] for n in reversed(names)), *_FORMER_NAMES):
        if found := [key for key in keys if key.split(".")[-2:] == ending]:
            return min(found, key=len)
    raise InputError(f"found no output embeddings in the safetensors of {name!r}")

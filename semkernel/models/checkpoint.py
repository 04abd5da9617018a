"""Reading the output embeddings from a model's safetensors, and nothing else of it."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from semkernel._utils.private.transformers import file_if_any

_HEADS = ("lm_head.weight", "embed_out.weight")
_INPUTS = ("embed_tokens.weight", "wte.weight", "word_embeddings.weight")


def read_output_embeddings(name: str, config: Any) -> Tensor:
    """Of a sharded model, only the shard that holds them is fetched."""
    shard = "model.safetensors"
    if index := file_if_any(name, "model.safetensors.index.json"):
        shard_of = json.loads(Path(index).read_text())["weight_map"]
        shard = shard_of[_head_among(shard_of, name, config)]
    if (path := file_if_any(name, shard)) is None:
        raise ValueError(f"{name!r} has no {shard}; name the model that the server's was made from")
    with safe_open(path, "pt") as file:
        head: Tensor = file.get_tensor(_head_among(file.keys(), name, config))
    if not head.is_floating_point() or head.itemsize < 2:
        raise ValueError(f"the head of {name!r} is quantised; name the model that it was made from")
    return head


def _head_among(keys: Iterable[str], name: str, config: Any) -> str:
    is_tied = getattr(config, "tie_word_embeddings", False)
    for endings in (_HEADS, _INPUTS) if is_tied else (_HEADS,):
        if found := [key for key in keys if key.endswith(endings)]:
            return min(found, key=len)
    raise ValueError(f"found no output embeddings in the safetensors of {name!r}")

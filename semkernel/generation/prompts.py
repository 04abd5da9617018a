"""What `generate` was given."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor
from transformers import Cache

Inputs = Mapping[str, Any] | Tensor

_UNDERSTOOD = {"input_ids", "inputs_embeds", "attention_mask", "token_type_ids"}
_UNDERSTOOD |= {"decoder_input_ids", "decoder_attention_mask"}


class Prompts:
    """The tensors among a call's inputs. Nothing here reads their values until it is asked to."""

    def __init__(
        self, inputs: Inputs, model: Any, config: Any = None, of_forward: bool = False
    ) -> None:
        """Keeps a call's tensors. `config` is its generation config.

        Unlike `generate`, `forward` infers no mask, and takes only the tokens that a cache lacks.
        """
        named = {"input_ids": inputs} if isinstance(inputs, Tensor) else inputs
        if not isinstance(named, Mapping):
            raise TypeError(f"inputs must be what generate was given, got {type(inputs).__name__}")
        self.tensors = {name: x for name, x in named.items() if isinstance(x, Tensor)}
        self.of_forward, self.is_causal = of_forward, not model.config.is_encoder_decoder
        config = config or getattr(model, "generation_config", None)
        self.pad_token_id = next(iter(as_ids(getattr(config, "pad_token_id", None))), None)
        self.eos_token_ids = as_ids(getattr(config, "eos_token_id", None))
        is_telling = self.pad_token_id not in (None, *self.eos_token_ids)
        self._infers_mask = not of_forward and is_telling and self.is_causal and self.embeds is None
        self._follows_a_cache = of_forward and any(isinstance(x, Cache) for x in named.values())

    @property
    def ids(self) -> Tensor | None:
        return self.tensors.get("input_ids")

    @property
    def embeds(self) -> Tensor | None:
        return self.tensors.get("inputs_embeds")

    @property
    def values(self) -> Tensor | None:
        """The embeddings if they were given, and else the ids: whichever the model reads."""
        return self.tensors.get("inputs_embeds", self.ids)

    @property
    def show_in_output(self) -> bool:
        """Whether `generate`'s sequences hold all that the model was told."""
        return self.is_causal and self.tensors.keys() <= {"input_ids", "attention_mask"}

    def mask(self) -> np.ndarray:
        """`[prompts, length]`: the tokens that the model saw."""
        if (given := self.tensors.get("attention_mask")) is not None:
            return (given.bool() if given.is_floating_point() else given).numpy(force=True) != 0
        assert self.values is not None
        if self._infers_mask:
            return self.values.numpy(force=True) != self.pad_token_id
        return np.ones(self.values.shape[:2], dtype=bool)

    def last_tokens(self) -> list[int] | None:
        """The token that each of a causal model's prompts ends with, if they are tokens."""
        if not self.is_causal or self.ids is None or self.embeds is not None:
            return None
        ids = self.ids.numpy(force=True)
        return ids[
            np.arange(len(ids)), self.mask()[:, -ids.shape[1] :].cumsum(1).argmax(1)
        ].tolist()

    def beyond_text(self) -> list[str]:
        """The inputs that a second pass over the text would lack."""
        others = self.tensors.keys() - _UNDERSTOOD - {"labels"}
        if "position_ids" in others:
            mask, positions = self.mask(), self.tensors["position_ids"].numpy(force=True)
            if positions.shape == mask.shape and (positions == mask.cumsum(1) - 1)[mask].all():
                others.remove("position_ids")
        has_longer_mask = self.values is not None and self.mask().shape != self.values.shape[:2]
        if self._follows_a_cache or has_longer_mask:
            others.add("a cache")
        return sorted(others)

    def length_in(self, sequences: Tensor) -> int:
        """How many of each output sequence's tokens were not generated."""
        given = self.ids if self.is_causal else self.tensors.get("decoder_input_ids")
        n_prompts = 1 if self.values is None else len(self.values)
        if len(sequences) % n_prompts == 0:
            if given is None:
                return 0 if self.is_causal else 1
            given = given.cpu().repeat_interleave(len(sequences) // len(given), 0)
            # A decoder's start token is put in front, unless it is there already.
            for start in (0,) if self.is_causal else (0, 1):
                if sequences[:, start : start + given.shape[1]].equal(given.long()):
                    return start + given.shape[1]
        raise ValueError(
            "the output does not begin with these inputs; pass both of one call, whole"
        )


def as_ids(ids: Any) -> list[int]:
    """Turns a config's token id, which may be None, one id or several, into a list."""
    if ids is None:
        return []
    return np.ravel(ids.cpu() if isinstance(ids, Tensor) else ids).tolist()

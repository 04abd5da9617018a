"""What a model's config and modules say about the lengths and positions that it takes."""

import math
from typing import Any

import torch

from semkernel._utils.private.torch import has_pre_hooks
from semkernel._utils.private.transformers import is_marked_recurrent, takes_any_mask
from semkernel.errors import InputError
from semkernel.models.forward import accepts

_CONTEXTS = ("max_encoder_position_embeddings", "max_position_embeddings", "max_seq_len")
# Past any of these a token's attention depends on more than the mask and its position id.
_WINDOWS = ("sliding_window", "window_size", "keep_window_size", "index_topk", "floor_scale")


def stated_context(config: Any) -> int | None:
    """Reads the context length from a config. None where there is no limit, as in T5."""
    text = config.get_text_config()
    return next((n for name in _CONTEXTS if (n := getattr(text, name, None) or 0) > 0), None)


def context(model: Any) -> int | None:
    """How many tokens the model takes, once it has used positions of its own."""
    stated = stated_context(model.config)
    return stated and stated - position_offset(model) - virtual_tokens(model)


def position_offset(model: Any) -> int:
    """The position id of the first token. RoBERTa and its kin count on from the padding's id."""
    embeddings = getattr(getattr(model, "base_model", None), "embeddings", None)
    table = getattr(embeddings, "position_embeddings", None)
    is_offset = isinstance(table, torch.nn.Embedding) and hasattr(embeddings, "padding_idx")
    return getattr(embeddings, "padding_idx", -1) + 1 if is_offset else 0


def virtual_tokens(model: Any) -> int:
    """Counts the tokens that PEFT's prompt or prefix tuning puts before every prompt."""
    return getattr(getattr(model, "active_peft_config", None), "num_virtual_tokens", 0)


def has_adapters_by_row(model: Any) -> bool:
    """Whether PEFT now treats rows by their place, for `adapter_names` or an activated LoRA."""
    layers = model.modules() if hasattr(model, "peft_config") else ()
    return any(hasattr(layer, "lora_A") and has_pre_hooks(layer) for layer in layers)


def rope_regime(model: Any, length: int) -> int:
    """Numbers the set of RoPE frequencies that a sequence of this length gets; 0 if it is short.

    LongRoPE and dynamic NTK choose the whole batch's frequencies by its longest sequence.
    """
    switch, is_dynamic = _rope_switch(model)
    return 0 if length <= switch else length if is_dynamic else 1


def may_mix_regimes(model: Any) -> bool:
    """Whether the model's RoPE frequencies depend on a sequence's length."""
    return _rope_switch(model)[0] < math.inf


def attends_by_mask_alone(model: Any) -> bool:
    """Whether only the mask and position ids decide attention: no recurrence, ALiBi or prefix."""
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    return (
        takes_any_mask(model)
        and not is_marked_recurrent(model)
        and kinds <= {"full_attention", "sliding_attention"}
        and accepts(model, "position_ids")
        and not virtual_tokens(model)
    )


def packable_length(model: Any) -> float:
    """The longest sequence for which nothing that the model declares rules packing out."""
    if not (attends_by_mask_alone(model) and accepts(model, "logits_to_keep")):
        return 0
    # An activated LoRA looks for its tokens in the whole sequence.
    adapter = getattr(model, "active_peft_config", None)
    if position_offset(model) or getattr(adapter, "alora_invocation_tokens", None):
        return 0
    config = model.config.get_text_config()
    windows = (getattr(config, name, None) or math.inf for name in _WINDOWS)
    return min(_rope_switch(model)[0], *windows)


def decoder_start(model: Any) -> int:
    """The token that `generate` begins an encoder-decoder's answer with."""
    config = model.generation_config
    for token in (config.decoder_start_token_id, config.bos_token_id):
        if token is not None:
            return int(token)
    raise InputError("the model's generation config has no decoder_start_token_id or bos_token_id")


def _rope_switch(model: Any) -> tuple[float, bool]:
    """The length past which the frequencies change, and whether they then change at every one."""
    config = model.config.get_text_config()
    stated = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [each for each in stated.values() if isinstance(each, dict)]
    switches = [(math.inf, False)]
    for rope in by_layer_type or [stated]:
        if "long_factor" in rope:
            name = "original_max_position_embeddings"
            switches.append((rope.get(name) or getattr(config, name), False))
        elif "dynamic" in rope.get("rope_type", ""):
            switches.append((config.max_position_embeddings, True))
    length, is_dynamic = min(switches)
    return length - virtual_tokens(model), is_dynamic

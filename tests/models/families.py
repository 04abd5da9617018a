"""A tiny random model for each family of attention, position and cache."""

import copy
import functools

import torch
import transformers

from semkernel.models.loading import auto_class

_IDS = {"vocab_size": 400, "bos_token_id": 2, "eos_token_id": 0, "pad_token_id": 1}
_LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2, **_IDS}
_BERT = _LAYERS | {"num_attention_heads": 2, "intermediate_size": 32}
_LLAMA = _BERT | {"num_key_value_heads": 2, "head_dim": 16}
_GPT2 = {"n_embd": 32, "n_layer": 2, "n_head": 2, "initializer_range": 0.2, **_IDS}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_VISION |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
_QWEN_VISION |= {"out_hidden_size": 32}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
_BART = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 32}.items()
}
_LINEAR = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8}
_LINEAR |= {"linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}

SWITCH = 48  # the length of a window, and past which LongRoPE takes other frequencies
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [9.0] * 8}

CONFIGS = {
    "qwen3": _LLAMA,
    "gpt2": _GPT2,
    "phi3": _LLAMA | {"original_max_position_embeddings": SWITCH, "rope_parameters": _LONGROPE},
    "mistral": _LLAMA | {"sliding_window": SWITCH},
    "gpt_oss": _LLAMA | {"sliding_window": SWITCH, "num_local_experts": 4},
    "llama4_text": _LLAMA
    | {"attention_chunk_size": SWITCH, "intermediate_size_mlp": 32, "num_local_experts": 2},
    "gemma3n_text": _LLAMA
    | {"sliding_window": SWITCH, "layer_types": ["sliding_attention", "full_attention"]}
    | {"num_kv_shared_layers": 0, "vocab_size_per_layer_input": 400, "laurel_rank": 4}
    | {"hidden_size_per_layer_input": 4, "activation_sparsity_pattern": [0.0, 0.0]},
    "roberta": _BERT | {"is_decoder": True},
    "bloom": _GPT2 | {"hidden_size": 32},
    "falcon": _LAYERS | {"num_attention_heads": 2, "alibi": True},
    "mamba": _LAYERS | {"state_size": 4},
    "recurrent_gemma": _LLAMA | {"num_hidden_layers": 3, "lru_width": 32},
    "lfm2": _LLAMA | {"layer_types": ["conv", "full_attention"]},
    "qwen3_5": {
        "text_config": _LLAMA
        | _LINEAR
        | {"rope_parameters": _MROPE | {"mrope_section": [1, 1, 0]}},
        "vision_config": _QWEN_VISION,
    },
    "t5": {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2, **_IDS}
    | {"decoder_start_token_id": 1},
    "bart": {"d_model": 32, "init_std": 0.2, "forced_eos_token_id": None, **_BART, **_IDS},
    "t5gemma": {"encoder": _LLAMA, "decoder": _LLAMA, "vocab_size": 400},
    "gemma3": {"text_config": _LLAMA | {"sliding_window": SWITCH}, "vision_config": _VISION}
    | {"mm_tokens_per_image": 4},
    "mistral3": {"text_config": _LLAMA, "vision_config": _VISION},
    "qwen2_5_vl": {
        "text_config": _LLAMA | {"rope_parameters": _MROPE},
        "vision_config": _QWEN_VISION,
    },
    "qwen3_vl": {
        "text_config": _LLAMA | {"rope_parameters": _MROPE},
        "vision_config": _QWEN_VISION | {"deepstack_visual_indexes": []},
    },
}
ADAPTERS = {
    "LoraConfig": {"init_lora_weights": False, "fan_in_fan_out": True},
    "PromptTuningConfig": {"num_virtual_tokens": 5},
    "PrefixTuningConfig": {"num_virtual_tokens": 5},
}


def config_of(family, **changes):
    return transformers.AutoConfig.for_model(family, **copy.deepcopy(CONFIGS[family]) | changes)


@functools.cache
def model_of(family):
    torch.manual_seed(0)
    if family in ADAPTERS:
        import peft

        adapter = getattr(peft, family)(task_type="CAUSAL_LM", **ADAPTERS[family])
        return peft.get_peft_model(model_of.__wrapped__("gpt2"), adapter).eval()
    config = config_of(family)
    is_multimodal = "vision_config" in CONFIGS[family]
    auto = transformers.AutoModelForImageTextToText if is_multimodal else auto_class(config, family)
    return auto.from_config(config).eval()

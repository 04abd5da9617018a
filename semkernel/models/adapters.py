"""PEFT's adapters: loading one from its folder, and telling which are at work in a model."""

import json
from pathlib import Path
from typing import Any

from semkernel._utils import extras
from semkernel._utils.hub import file_if_any


def base_of(name: str) -> str | None:
    """Names the model that an adapter was made for; None if `name` is not an adapter alone."""
    try:
        if file_if_any(name, "config.json") or not (
            path := file_if_any(name, "adapter_config.json")
        ):
            return None
        return str(json.loads(Path(path).read_bytes())["base_model_name_or_path"])
    except (OSError, ValueError, LookupError):  # loading it as a model then says what is wrong
        return None


def attached(model: Any, name: str) -> Any:
    """Loads the adapter `name` onto a model."""
    extras.require("peft", "an adapter")
    import peft

    return peft.PeftModel.from_pretrained(model, name)


def active(model: Any) -> list[str]:
    """Names the adapters that a forward pass would use."""
    if not getattr(model, "peft_config", None):
        return []
    layers = [
        each
        for each in model.modules()
        if isinstance(getattr(type(each), "disable_adapters", None), property)
    ]
    if not layers:  # prompt and prefix tuning wrap the model as a whole
        is_on = getattr(model, "has_active_enabled_adapter", False)
        return list(model.active_adapters) if is_on else []
    in_use = (each for each in layers if not each.disable_adapters)
    return sorted({name for each in in_use for name in each.active_adapters})

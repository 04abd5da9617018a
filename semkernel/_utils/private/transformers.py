"""transformers' private attributes and one keyword. None is needed to import the package."""

import contextlib
from collections.abc import Iterator
from typing import Any

from transformers.utils import cached_file


def takes_any_mask(model: Any) -> bool:
    """Whether the model hands a 4D attention mask to an attention function that obeys it."""
    attention = getattr(model.config.get_text_config(), "_attn_implementation", None)
    return attention in ("sdpa", "eager") and model.is_backend_compatible()


def is_marked_recurrent(model: Any) -> bool:
    """transformers 5.17 has this mark. By 5.27 it is gone, and `layer_types` tells instead."""
    return getattr(model, "_is_stateful", False)


@contextlib.contextmanager
def removing_capture_hooks(model: Any) -> Iterator[None]:
    """Takes off the hooks that `output_hidden_states` leaves, with which no model pickles."""
    mark = "_output_capturing_hooks_installed"
    before = [(each, {*each._forward_hooks}, mark in vars(each)) for each in model.modules()]
    try:
        yield
    finally:
        for module, known, was_marked in before:
            for key in module._forward_hooks.keys() - known:
                if getattr(module._forward_hooks[key], "__name__", "") == "output_capturing_hook":
                    del module._forward_hooks[key]
            if not was_marked:
                vars(module).pop(mark, None)


def file_if_any(model_name: str, file: str) -> str | None:
    """None for a file that the model lacks. Any other failure to fetch it still raises."""
    return cached_file(model_name, file, _raise_exceptions_for_missing_entries=False)

"""transformers' private names."""

import contextlib
from collections.abc import Iterator
from typing import Any


def takes_any_mask(model: Any) -> bool:
    """Whether the model hands a 4D attention mask to an attention function that obeys it."""
    attention = getattr(model.config.get_text_config(), "_attn_implementation", None)
    return attention in ("sdpa", "eager") and model.is_backend_compatible()


def is_marked_recurrent(model: Any) -> bool:
    """Whether transformers marks the model as recurrent.

    5.17 has this mark. By 5.27 it is gone, and `layer_types` tells instead.
    """
    return getattr(model, "_is_stateful", False)


@contextlib.contextmanager
def removing_capture_hooks(model: Any) -> Iterator[None]:
    """Takes off the hooks that `output_hidden_states` leaves, with which no model pickles."""
    mark = "_output_capturing_hooks_installed"
    before = [(each, {*_hooks_of(each)}, mark in vars(each)) for each in model.modules()]
    try:
        yield
    finally:
        marked = [each for each, _, had_mark in before if not had_mark and mark in vars(each)]
        added = [
            (each, key)
            for each, known, _ in before
            for key, hook in _hooks_of(each).items()
            if key not in known and getattr(hook, "__name__", "") == "output_capturing_hook"
        ]
        # Both or neither: the mark is what tells transformers that the hooks are there.
        if marked and added:
            for module in marked:
                delattr(module, mark)
            for module, key in added:
                del _hooks_of(module)[key]


def _hooks_of(module: Any) -> dict[int, Any]:
    return getattr(module, "_forward_hooks", {})

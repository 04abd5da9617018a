"""transformers' private names."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers.utils import cached_file


def takes_any_mask(model: Any) -> bool:
    """Whether the model hands a 4D attention mask to an attention function that obeys it."""
    if not getattr(model, "_supports_attention_backend", False):
        return False
    return model.config.get_text_config()._attn_implementation in ("sdpa", "eager")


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


class TrainerInternals:
    """A mixin that goes before `Trainer` among a class's bases."""

    def _save_own_state(self, checkpoint: Path) -> None:
        """Called with the optimiser's turn, so before the checkpoint counts as whole."""
        raise NotImplementedError

    def _load_own_state(self, checkpoint: Path) -> None:
        raise NotImplementedError

    def _wrap_collator(self, collate: Any) -> Any:
        """Given the collator of any plain data set, with the removal of unused columns in it."""
        raise NotImplementedError

    def _get_collator_with_removed_columns(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrap_collator(super()._get_collator_with_removed_columns(*args, **kwargs))  # type: ignore[misc]

    def _inputs_for(self: Any, rows: list[Any]) -> Any:
        """A batch as a training step would get it: collated, and on the model's device."""
        collate = self._get_collator_with_removed_columns(self.data_collator, "calibration")
        return self._prepare_inputs(collate(rows))

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)  # type: ignore[misc]
        self._save_own_state(Path(output_dir))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)  # type: ignore[misc]
        if checkpoint is not None:
            self._load_own_state(Path(checkpoint))

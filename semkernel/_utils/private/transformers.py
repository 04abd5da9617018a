"""transformers' private names."""

import contextlib
import inspect
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any, Literal, NamedTuple

from torch import Tensor
from transformers import GenerationConfig, GenerationMixin
from transformers.utils import cached_file

Loop = Literal["sample", "beams", "assisted"]  # the first is greedy search too

_GENERATE = inspect.unwrap(GenerationMixin.generate).__code__
# By the code's id, since hashing a code object reads all of it.
_LOOPS: dict[int, Loop] = {
    id(GenerationMixin._sample.__code__): "sample",
    id(GenerationMixin._beam_search.__code__): "beams",
    id(GenerationMixin._assisted_decoding.__code__): "assisted",
}


class DecodingStep(NamedTuple):
    """What `generate` knows at a step, and does not tell a logits processor."""

    config: GenerationConfig  # each call makes its own copy, so this also tells calls apart
    inputs: Tensor | None  # `generate`'s first argument, and its other keywords
    keywords: dict[str, Any]
    loop: Loop | None  # None for a `custom_generate`
    logits: Tensor | None  # before any processor; None in an unknown loop, and for a draft
    is_draft: bool  # assisted decoding will come back to this step with the model's own logits


def decoding_step() -> DecodingStep | None:
    """The step of `generate` that this thread is in, read off the call stack.

    The other way to the raw logits is a hook, which would stay on the user's model, be traced by
    `torch.compile` and be pickled with it, and still could not tell beams from samples.
    """
    loop, loop_frame, is_draft = None, None, False
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        code = frame.f_code
        if id(code) in _LOOPS:
            loop, loop_frame = _LOOPS[id(code)], frame
        elif code.co_name == "get_candidates":
            is_draft = True
        elif code is _GENERATE:
            config, inputs, keywords = _locals(frame, "generation_config", "inputs", "kwargs")
            if not config.is_assistant:
                logits = None if is_draft or not loop_frame else _raw_logits(loop, loop_frame)
                return DecodingStep(config, inputs, keywords, loop, logits, is_draft)
    return None


def _raw_logits(loop: Loop | None, frame: FrameType) -> Tensor:
    if loop == "assisted":
        logits, position = _locals(frame, "next_token_logits", "i")
        return logits[:, position]
    return _locals(frame, "logits" if loop == "beams" else "next_token_logits")[0]


def _locals(frame: FrameType, *names: str) -> list[Any]:
    everything = frame.f_locals
    values = [everything[name] for name in names]
    if isinstance(everything, dict):
        everything.clear()  # before Python 3.13 a copy, which would keep a step's logits alive
    return values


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

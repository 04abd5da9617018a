"""Keeping apart the calls that several threads make with one processor."""

import threading
from typing import Any

from torch import Tensor

from semkernel._utils.private.transformers import DecodingStep, decoding_step
from semkernel.generation.history import WINDOW, History
from semkernel.generation.padding import PaddingRules


class _OfThisThread(threading.local):
    history: History | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _OfThisThread, ()


class Calls:
    """Holds the history of each thread's latest call."""

    def __init__(self, model: Any, tokenizer: Any, window: int = WINDOW) -> None:
        self.padding, self._window = PaddingRules(model, tokenizer), window
        self._own = _OfThisThread()
        self.reset()

    def reset(self) -> None:
        self._latest: History | None = None
        self._own.history, self._have_overlapped = None, False

    def to_extend(self, input_ids: Tensor, step: DecodingStep | None) -> History:
        """Finds the history that a step belongs to, or begins one."""
        history, latest = self._own.history, self._latest
        if step is None and history is not latest and not _continues(input_ids, history):
            # A loop of the user's may change threads, as a generator in a web server does.
            history = latest if _continues(input_ids, latest) else history
        if history is None or (step and step.config) is not (history.call and history.call.config):
            history = History(self.padding, self._window, step)
        elif history is not latest:
            self._have_overlapped = True
        self._own.history = self._latest = history
        return history

    def to_report(self, output: Any) -> History:
        """Finds the history that this thread asks about. Another may have run it, as to stream."""
        history, latest = self._own.history, self._latest
        if history is None and not self._have_overlapped:
            history = latest
        if history is not latest and output is None:
            raise ValueError(
                "several threads have used this processor, so only generate's output shows which "
                "call is meant; pass it, or build a processor for each thread"
            )
        return history or History(self.padding, self._window, None)


def step_over(scores: Tensor) -> DecodingStep | None:
    """Finds `generate`'s step, as far as it is about these scores: a wrapper may pass some rows."""
    step = decoding_step()
    if step and step.logits is not None and step.logits.shape != scores.shape:
        return step._replace(loop=None, logits=None)
    return step


def _continues(input_ids: Tensor, history: History | None) -> bool:
    return history is not None and input_ids[:, :-1].cpu().equal(history.input_ids.cpu())

"""Which call a step belongs to, and which call a user asks about."""

import functools
import threading
from collections import deque
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from semkernel.generation.history import Generation, History, Step
from semkernel.generation.padding import PaddingRules
from semkernel.generation.prompts import Prompts
from semkernel.generation.watch import Call, watch

MAX_BATCHES = 100_000  # of a pipeline's call, whose results wait to be read


class _OfThisThread(threading.local):
    history: History | None = None
    scope: Call | None = None  # the call in which it began, if that is still running
    unread: Any = None  # that call's list of processors, if a pipeline may pass it again


class Recorder:
    """Holds each thread's latest history, and one for each output of `generate` that lives."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model, self._tokenizer = model, tokenizer
        self.watch, self.padding = watch(model), PaddingRules(model, tokenizer)
        self._own, self._by_output = _OfThisThread(), WeakIdKeyDictionary()
        self.reset()

    def __reduce__(self) -> tuple[Any, ...]:
        return Recorder, (self.model, self._tokenizer)

    def reset(self) -> None:
        self._latest: History | None = None
        self._own.history, self._own.unread, self._have_overlapped = None, None, False

    def expect(self, call: Call) -> None:
        """Sees to it that a call which never reaches the processor leaves no older result."""
        before = self._own.history

        def check(output: Any) -> None:
            if self._own.history is before:
                self.reset()
                if output is not None:
                    raise ValueError("this way of generating never called its logits processors")

        if call is self.watch.call():
            call.on_exit.append(check)

    def step(self, input_ids: Tensor, scores: Tensor) -> tuple[History, Step]:
        """Finds the history that these rows continue, or begins one."""
        call, own, latest = self.watch.call(), self._own, self._latest
        candidates = [own.history] if own.scope is call else []
        if call is None and latest is not own.history and latest and not latest.is_of_generate:
            candidates.append(latest)  # a loop may change threads, as in a web server
        for history in candidates:
            if history and (step := history.advance(input_ids)):
                self._have_overlapped |= history is not latest
                own.history = self._latest = history
                return history, step
        history = self.begin(input_ids, scores)
        return history, history.first_step

    def begin(self, input_ids: Tensor, scores: Tensor) -> History:
        call, own = self.watch.call(), self._own
        if own.history and own.history.has_ended:
            own.history.rows = {}  # which grow with every step, and serve only the latest call
        if call and _are_the_prompts(input_ids, call.prompts):
            self.padding.check(call.prompts)
            history = History(call, call.prompts, input_ids, scores)
            self._join_a_pipelines_batches(history, call)
        else:
            history = History(None, self._guess(input_ids, scores), input_ids, scores)
            own.unread = None
        if call:
            call.on_exit.append(functools.partial(self._end, history))
        own.scope, own.history, self._latest = call, history, history
        return history

    def latest(self, is_sure: bool = True) -> History | None:
        """This thread's latest call, or the only thread's that ran one, as when streaming."""
        history, latest = self._own.history, self._latest
        if history is None and not self._have_overlapped:
            history = latest
        if history is not latest and is_sure:
            raise ValueError(
                "several threads have used this processor, so only generate's output shows which "
                "call is meant; pass it, or build a processor for each thread"
            )
        self._own.unread = None
        return history

    def only_call(self) -> History:
        """The call that is meant when no output is given."""
        if (history := self.latest()) is None:
            raise ValueError(
                "there is no call to report on: pass this in generate's logits_processor first"
            )
        if history.earlier:
            raise ValueError(
                f"this processor has served {len(history.earlier) + 1} batches in a row, as for a "
                "pipeline; pass the pipeline's results, or generate's output. A monitor needs one "
                "batch at a time"
            )
        return history

    def find(self, sequences: Tensor, prompts: Prompts | None) -> tuple[History, Generation] | None:
        """The call that returned this very tensor, or else the latest, if it can only be that."""
        latest = self.latest(is_sure=False)
        history = self._by_output.get(sequences)
        if history is None and latest:
            is_plain = latest.shows_prompts and (prompts is None or prompts.show_in_output)
            history = latest if is_plain or not (latest.is_of_generate or prompts) else None
        generation = history and history.generation_in(sequences)
        return (history, generation) if history and generation else None

    def _end(self, history: History, output: Any) -> None:
        sequences = _sequences_in(output)
        history.end(sequences)
        self._own.scope = None
        if sequences is not None:
            self._by_output[sequences] = history

    def _join_a_pipelines_batches(self, history: History, call: Call) -> None:
        """A pipeline calls `generate` for each batch, under `no_grad` and with the same list."""
        own = self._own
        if call.processors is own.unread and own.history:
            history.earlier = own.history.earlier or deque(maxlen=MAX_BATCHES)
            history.earlier.append(own.history.as_earlier_batch())
        own.unread = call.processors if call.began_without_grad else None

    def _guess(self, input_ids: Tensor, scores: Tensor) -> Prompts | None:
        """The prompts of a user's own loop, if its tokens can be all that the model was given."""
        if self.model.config.is_encoder_decoder or not input_ids.shape[1]:
            return None
        inputs = {"input_ids": input_ids.clone()}
        raw = self.watch.raw_step(input_ids)
        if raw and (mask := raw.forward_pass.plain_mask) is not None:
            inputs["attention_mask"] = mask.clone()
        prompts = Prompts(inputs, self.model, of_forward=True)
        try:
            self.padding.check_what_no_pass_mends(prompts)
        except ValueError:
            return None
        # A loop may pick each row's logits itself. One that took the last is held to our rules.
        if raw and (raw.forward_pass.n_logits == 1 or raw.logits.to(scores).equal(scores)):
            self.padding.check(prompts)
        return prompts


def checked_sequences(output: Any) -> Tensor:
    if (sequences := _sequences_in(output)) is None:
        shape = f" of shape {tuple(output.shape)}" if isinstance(output, Tensor) else ""
        raise TypeError(
            "output must be all that generate returned, or a list of a pipeline's results; got "
            f"{type(output).__name__}{shape}"
        )
    return sequences


def _sequences_in(output: Any) -> Tensor | None:
    sequences = getattr(output, "sequences", output)
    is_ids = isinstance(sequences, Tensor) and not sequences.is_floating_point()
    return sequences if is_ids and sequences.dim() == 2 else None


def _are_the_prompts(input_ids: Tensor, prompts: Prompts) -> bool:
    """They are not if a wrapper passes only some rows, or if `generate` has changed them."""
    try:
        return prompts.length_in(input_ids.cpu()) == input_ids.shape[1]
    except ValueError:
        return False

"""Learning what `generate` does not tell a logits processor, through the model's public methods.

A processor is given only tokens and scores, and the scores have been through penalties already. So
while one exists, its model has a forward hook, which sees the raw logits and the cache, and a
wrapper around `generate`, which sees the arguments and the result. Neither changes a value.
"""

import contextlib
import copy
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from transformers import GenerationConfig, LogitsProcessor

from semkernel.generation.prompts import Prompts
from semkernel.models.forward import unwrapped
from semkernel.models.lookahead import ForwardPass

_BY_PLACE = ("inputs", "generation_config", "logits_processor")


class Call:
    """One call of `generate`. Nothing is worked out until a processor asks.

    Attributes:
        arguments: by name.
        on_exit: each is given the output, or None after an error.
    """

    def __init__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._model, self.arguments = model, dict(zip(_BY_PLACE, args, strict=False)) | kwargs
        self.processors = self.arguments.get("logits_processor") or ()
        self.began_without_grad = not torch.is_grad_enabled()
        self.on_exit: list[Callable[[Any], None]] = []

    @functools.cached_property
    def config(self) -> GenerationConfig:
        """The settings in force: keywords first, then the config given, then the model's."""
        config, given = copy.copy(self._model.generation_config), self.arguments
        stated = vars(given.get("generation_config") or config)
        vars(config).update({name: x for name, x in stated.items() if x is not None})
        vars(config).update({name: given[name] for name in vars(config).keys() & given})
        return config

    @functools.cached_property
    def mode(self) -> str:
        """A value of transformers' `GenerationMode`, or "custom"."""
        if self.arguments.get("custom_generate") is not None:
            return "custom"
        return self.config.get_generation_mode(self.arguments.get("assistant_model")).value

    @property
    def keeps_rows(self) -> bool:
        """Whether each step adds one token to each row, in its place."""
        return self.mode in ("greedy_search", "sample")

    @property
    def has_drafts(self) -> bool:
        return self.mode == "assisted_generation"

    @functools.cached_property
    def prompts(self) -> Prompts:
        inputs = {
            self._model.main_input_name if name == "inputs" else name: value
            for name, value in self.arguments.items()
            if value is not None and name not in vars(self.config) and "negative_prompt" not in name
        }
        return Prompts(inputs, self._model, self.config)


class WatchingProcessor(LogitsProcessor):
    """A processor that is told of a call that lists it, before anything is computed."""

    def _expect(self, call: Call) -> None:
        raise NotImplementedError


class RawStep(NamedTuple):
    """The model's own result for a decoding step."""

    logits: Tensor  # [B, V]
    forward_pass: ForwardPass
    n_ahead: int  # the drafted tokens that the pass read beyond this step


class Watch:
    """Keeps the hook and the wrapper on a model for as long as a processor holds this."""

    def __init__(self, model: Any) -> None:
        self._model, self._hook = model, _Hook()
        self._generate = model.generate = _Generate(model, self._hook)
        handle = model.register_forward_hook(self._hook, with_kwargs=True)
        weakref.finalize(self, _detach, weakref.ref(self._generate), handle)

    def __reduce__(self) -> tuple[Any, ...]:
        return watch, (self._model,)

    @property
    def is_attached(self) -> bool:
        return vars(self._model).get("generate") is self._generate

    def call(self) -> Call | None:
        """The call that this thread is in; None in a decoding loop of the user's."""
        return self._generate.thread.call

    def raw_step(self, input_ids: Tensor) -> RawStep | None:
        """Finds the pass that read these tokens. There is none for an assistant's draft."""
        if self._generate.thread.is_drafting:
            return None
        call = self.call()
        for logits, forward_pass in self._hook.latest_first():
            n_ahead = 0
            if call and call.has_drafts:
                n_ahead = forward_pass.cached_length() - input_ids.shape[1]
            fits = len(logits) == len(input_ids) and 0 <= n_ahead < logits.shape[1]
            if fits and forward_pass.has_read(input_ids, n_ahead):
                return RawStep(logits[:, -1 - n_ahead].detach(), forward_pass, n_ahead)
        return None


_WATCHES: weakref.WeakValueDictionary[int, Watch] = weakref.WeakValueDictionary()
_LOCK = threading.Lock()


def watch(model: Any) -> Watch:
    """Gives the watch that a model's processors share."""
    model = unwrapped(model)
    with _LOCK:
        if not ((found := _WATCHES.get(id(model))) and found.is_attached):
            found = _WATCHES[id(model)] = Watch(model)
    return found


class _Thread(threading.local):
    def __init__(self) -> None:
        self.call: Call | None = None
        self.is_drafting = False
        # By their logits, so that a pass is forgotten as soon as its caller lets those go.
        self.passes = WeakIdKeyDictionary()


class _Hook:
    """Notes each forward pass, and keeps neither its logits nor its cache alive."""

    def __init__(self) -> None:
        self.thread = _Thread()
        self.is_generating = False
        self.compiled: tuple[Any, ...] | None = None

    def __call__(self, model: Any, args: Any, kwargs: Any, output: Any) -> None:
        if not torch.compiler.is_compiling():
            self._note(args, kwargs, output)
        elif self.is_generating:
            self.compiled = args, kwargs, output  # all that a graph can do without a break

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the model gets a hook that does nothing, and that loads without this package.
        return getattr, (contextlib.nullcontext, "__exit__")

    def latest_first(self) -> Iterator[tuple[Tensor, ForwardPass]]:
        if compiled := self.compiled:
            self.compiled = None
            self._note(*compiled)
        return reversed(list(self.thread.passes.items()))

    def _note(self, args: Any, kwargs: Any, output: Any) -> None:
        logits = output.get("logits") if isinstance(output, Mapping) else None
        if logits is not None and logits.dim() == 3:
            inputs = dict(zip(["input_ids"], args, strict=False)) | kwargs
            self.thread.passes[logits] = ForwardPass(inputs, output)


class _Generate:
    """Calls the model's `generate` with the same arguments, and notes the call meanwhile."""

    def __init__(self, model: Any, hook: _Hook) -> None:
        self.model, self.thread, self._hook = model, hook.thread, hook
        self.replaced = vars(model).get("generate")
        self._generate = model.generate
        self._running: set[object] = set()
        functools.update_wrapper(self, self._generate, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = Call(self.model, args, kwargs)
        if getattr(call.arguments.get("generation_config"), "is_assistant", False):
            # The model drafts for itself, as with `assistant_early_exit`.
            with self._within(self.thread.call, is_drafting=True):
                return self._generate(*args, **kwargs)
        output = None
        with self._within(call, is_drafting=False):
            try:
                for processor in call.processors:
                    if isinstance(processor, WatchingProcessor):
                        processor._expect(call)
                output = self._generate(*args, **kwargs)
            finally:
                while call.on_exit:
                    call.on_exit.pop()(output)
        return output

    def __reduce__(self) -> tuple[Any, ...]:
        if self.replaced is not None:
            return functools.partial, (self.replaced,)
        return functools.partial, (type(self.model).generate, self.model)

    @contextlib.contextmanager
    def _within(self, call: Call | None, is_drafting: bool) -> Iterator[None]:
        thread, hook, token = self.thread, self._hook, object()
        outer = thread.call, thread.is_drafting, thread.passes
        thread.call, thread.is_drafting, thread.passes = call, is_drafting, WeakIdKeyDictionary()
        self._running.add(token)
        hook.is_generating = True
        try:
            yield
        finally:
            thread.call, thread.is_drafting, thread.passes = outer
            self._running.remove(token)
            hook.is_generating, hook.compiled = bool(self._running), None


def _detach(wrapper: "weakref.ref[_Generate]", handle: Any) -> None:
    handle.remove()
    # If another library has wrapped ours since, that stays, and ours only passes calls on.
    if (ours := wrapper()) and vars(ours.model).get("generate") is ours:
        del ours.model.generate
        if ours.replaced is not None:
            ours.model.generate = ours.replaced

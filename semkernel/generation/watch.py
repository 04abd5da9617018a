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
        self._model, self._thread = model, _Thread()
        self._generate = model.generate = _Generate(model, self._thread)
        handle = model.register_forward_hook(_Hook(self._thread), with_kwargs=True)
        weakref.finalize(self, _detach, weakref.ref(self._generate), handle)

    @property
    def is_attached(self) -> bool:
        return vars(self._model).get("generate") is self._generate

    def call(self) -> Call | None:
        """The call of `generate` that this thread is in; None in a decoding loop of the user's."""
        return self._thread.scope.call

    def raw_step(self, input_ids: Tensor) -> RawStep | None:
        """Finds the pass that read these tokens. There is none for an assistant's draft."""
        call = self.call()
        for logits, forward_pass in self._thread.scope.latest_first():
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


class _Scope:
    """What one thread has seen within one call of `generate`, or outside all."""

    def __init__(self, call: Call | None = None, is_drafting: bool = False) -> None:
        self.call, self.is_drafting = call, is_drafting
        # By their logits, so that a pass is forgotten as soon as its caller lets those go.
        self._passes = WeakIdKeyDictionary()
        self.compiled: tuple[Any, ...] | None = None  # a pass that is yet to be noted

    def note(self, args: Any, kwargs: Any, output: Any) -> None:
        logits = output.get("logits") if isinstance(output, Mapping) else None
        if logits is not None and logits.dim() == 3:
            inputs = dict(zip(["input_ids"], args, strict=False)) | kwargs
            self._passes[logits] = ForwardPass(inputs, output)

    def latest_first(self) -> Iterator[tuple[Tensor, ForwardPass]]:
        if compiled := self.compiled:
            self.compiled = None
            self.note(*compiled)
        return reversed([] if self.is_drafting else list(self._passes.items()))


class _Thread(threading.local):
    def __init__(self) -> None:
        self.scope = _Scope()


class _Hook:
    """Notes each forward pass, and keeps neither its logits nor its cache alive."""

    def __init__(self, thread: _Thread) -> None:
        self._thread = thread

    def __call__(self, model: Any, args: Any, kwargs: Any, output: Any) -> None:
        scope = self._thread.scope
        if not torch.compiler.is_compiling():
            scope.note(args, kwargs, output)
        elif scope.call is not None:
            scope.compiled = args, kwargs, output  # all that a graph can do without a break

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the model gets a hook that does nothing, and that loads without this package.
        return getattr, (contextlib.nullcontext, "__exit__")


class _Generate:
    """Calls the model's `generate` with the same arguments, and notes the call meanwhile."""

    def __init__(self, model: Any, thread: _Thread) -> None:
        self.model, self._thread = model, thread
        self.replaced = vars(model).get("generate")
        self._generate = model.generate
        functools.update_wrapper(self, self._generate, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = Call(self.model, args, kwargs)
        if getattr(call.arguments.get("generation_config"), "is_assistant", False):
            # The model drafts for itself, as with `assistant_early_exit`.
            with self._within(_Scope(self._thread.scope.call, is_drafting=True)):
                return self._generate(*args, **kwargs)
        output = None
        with self._within(_Scope(call)):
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
    def _within(self, scope: _Scope) -> Iterator[None]:
        outer, self._thread.scope = self._thread.scope, scope
        try:
            yield
        finally:
            self._thread.scope = outer


def _detach(wrapper: "weakref.ref[_Generate]", handle: Any) -> None:
    handle.remove()
    # If another library has wrapped ours since, that stays, and ours only passes calls on.
    if (ours := wrapper()) and vars(ours.model).get("generate") is ours:
        del ours.model.generate
        if ours.replaced is not None:
            ours.model.generate = ours.replaced

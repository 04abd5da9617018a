"""What a model's `forward` takes and gives, and what its key-value cache holds."""

import contextlib
import inspect
import threading
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from semkernel._utils.private.torch import is_compiled_in_place, uncompiled
from semkernel._utils.private.transformers import removing_capture_hooks

# Relative errors. On SmolLM2 and GPT-2 rounding gives up to 0.03 in bfloat16 and 0.01 in float16,
# and a mask or position ids that are ignored give 0.09 and more.
_ROUNDING = {torch.bfloat16: 0.05, torch.float16: 0.02}
# RecurrentGemma keeps its state in its modules, where a pass of ours would spoil a generation's.
_OF_A_FRESH_MODEL = {"training": False, "recurrent_states": None, "conv1d_state": None}
_STANCE = threading.RLock()  # the compiler's stance is the whole process's
_LOCKS: weakref.WeakKeyDictionary[Any, threading.RLock] = weakref.WeakKeyDictionary()


class LayerCache(NamedTuple):
    """One attention layer's part of a key-value cache."""

    keys: Tensor  # [B, attention heads, tokens, width]
    values: Tensor


class Output(NamedTuple):
    """What is kept of a forward pass."""

    logits: Tensor  # [..., V]
    hidden: Tensor | None  # [..., d], the last layer's states, if they were asked for

    def at(self, rows: Any, positions: Any) -> "Output":
        """Picks some positions of some rows. With `logits_to_keep`, count from the end."""
        hidden = self.hidden
        return Output(
            self.logits[rows, positions], None if hidden is None else hidden[rows, positions]
        )


class _WithoutCudnnAttention:
    """Turns cuDNN's attention off while any thread is inside, unless it is the only kind allowed.

    It builds a plan for each new shape, which takes longer than a pass, and ours all differ.
    """

    def __init__(self) -> None:
        self._lock, self._n_inside, self._was_on = threading.Lock(), 0, False

    def __enter__(self) -> None:
        with self._lock:  # the switch is the whole process's
            self._n_inside += 1
            flags = torch.backends.cuda
            if flags.cudnn_sdp_enabled() and flags.math_sdp_enabled():
                flags.enable_cudnn_sdp(False)
                self._was_on = True

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._n_inside -= 1
            if self._was_on and not self._n_inside:
                torch.backends.cuda.enable_cudnn_sdp(True)
                self._was_on = False


_WITHOUT_CUDNN = _WithoutCudnnAttention()


def call(model: Any, with_hidden: bool, **inputs: Any) -> Output:
    """Runs one forward pass."""
    if not with_hidden:
        return Output(model(**inputs).logits, None)
    with removing_capture_hooks(model):
        output = model(**inputs, output_hidden_states=True)
    layers = output.decoder_hidden_states if "decoder_input_ids" in inputs else output.hidden_states
    hidden = layers[-1]
    if hidden.dim() == 4:  # several residual streams: Gemma 3n has them first, others after tokens
        hidden = hidden.mean(
            0 if hasattr(model.config.get_text_config(), "altup_num_inputs") else 2
        )
    return Output(output.logits, hidden)


@contextlib.contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """Gives this thread the model, without dropout or gradients, and restores its state after.

    Threads take turns, since the mode is shared, and so are the frequencies that dynamic RoPE
    rewrites at each pass. One pass already fills the cores or the GPU.
    """
    with _LOCKS.setdefault(uncompiled(model), threading.RLock()), torch.no_grad():
        changed = [
            (vars(module), name, value)
            for module in model.modules()
            for name in _OF_A_FRESH_MODEL
            if (value := vars(module).get(name)) is not None and value is not False
        ]
        for attributes, name, _ in changed:
            attributes[name] = _OF_A_FRESH_MODEL[name]
        try:
            with _WITHOUT_CUDNN if model.device.type != "cpu" else contextlib.nullcontext():
                yield
        finally:
            for attributes, name, value in changed:
                attributes[name] = value


@contextlib.contextmanager
def eagerly(model: Any) -> Iterator[None]:
    """Runs a compiled model uncompiled, for a few passes of odd shapes beside `generate`'s.

    Each would be compiled anew, and under CUDA graphs would overwrite the step's logits.
    """
    if model is uncompiled(model) and not is_compiled_in_place(unwrapped(model)):
        yield
        return
    with _STANCE, torch.compiler.set_stance("force_eager"):
        yield


def agree(logits: Tensor, expected: Tensor, model: Any) -> bool:
    """Whether rows of logits `[..., V]` differ by no more than the model's rounding."""
    dtypes = [model.dtype, logits.dtype]  # autocast shows in the logits
    if logits.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32":
        dtypes.append(torch.float16)  # which has as many digits
    rounding = max(_ROUNDING.get(dtype, 1e-4) for dtype in dtypes)
    is_possible = expected.float().softmax(-1) > 0  # some models rule tokens out
    found, expected = (x.float().where(is_possible, torch.nan) for x in (logits, expected))
    if not found.isfinite().equal(is_possible):
        return False
    found, expected = ((x - x.nanmean(-1, keepdim=True)).nan_to_num() for x in (found, expected))
    return bool(((found - expected).norm(dim=-1) <= rounding * expected.norm(dim=-1)).all())


def unwrapped(model: Any) -> Any:
    """Gives the transformers model that is under `torch.compile` or PEFT."""
    model = uncompiled(model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def accepts(model: Any, argument: str) -> bool:
    """Whether the model's `forward` has a parameter of this name."""
    return argument in inspect.signature(unwrapped(model).forward).parameters


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Turns `[B, new, all]` booleans into the 4D mask that a model passes on as it is."""
    unseen = ~visible[:, None]
    return torch.zeros_like(unseen, dtype=dtype).masked_fill_(unseen, torch.finfo(dtype).min)


def with_cache(model: Any, cache: Any) -> dict[str, Any]:
    """Gives the arguments that pass a cache to `forward`, under the name that it takes."""
    return {"use_cache": True, "cache" if accepts(model, "cache") else "past_key_values": cache}


def layers_of(cache: Any) -> list[LayerCache]:
    return [LayerCache(layer.keys, layer.values) for layer in cache.layers]

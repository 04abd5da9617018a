"""What the modules that hold a weight table share: its buffers, calling, saving and loading."""

import math
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from semkernel._utils.private.torch import KernelModule, buffers_of
from semkernel._utils.tensors import as_rows, with_leading_shape
from semkernel.backends.base import Result
from semkernel.ops import registration, validation
from semkernel.ops.dispatch import Dispatcher
from semkernel.ops.table import WeightTable

_read_by_kernels = operator.itemgetter(*WeightTable._fields, "label_ids")
_CHECKS: dict[str, Callable[[float], float]] = {
    "k": lambda k: validation.checked_k(int(k) if k.is_integer() else k, sys.maxsize),
    "tau": validation.checked_tau,
    "temperature": validation.checked_temperature,
    "softcap": lambda softcap: validation.checked_positive("softcap", softcap),
}


class TableModule(KernelModule):
    """The base of the modules that vote with a prepared table of weights."""

    log_peak: Tensor
    tile_index: Tensor
    tiles: Tensor
    label_ids: Tensor
    k: int | None
    tau: float | None
    temperature: float = 1.0  # for a pickle that has none
    backend: str

    _SAVED_OPTIONS: tuple[str, ...] = ("k", "tau", "temperature")
    # With the addresses that it was made for.
    _cached: tuple[tuple[int, ...], Dispatcher] | None = None

    def get_extra_state(self) -> Tensor:
        """The options, with NaN for None. It is a tensor so that safetensors can hold it."""
        values = [getattr(self, name) for name in self._SAVED_OPTIONS]
        values = [math.nan if value is None else value for value in values]
        return torch.tensor(values, dtype=torch.float64, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        for name, value in self._options_in(state).items():
            setattr(self, name, value)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_cached": None}

    def _configure(
        self, per_token: Tensor, k: int | None, temperature: float, backend: str
    ) -> None:
        torch.nn.Module.__init__(self)
        if per_token.is_meta:
            raise ValueError("cannot prepare from a tensor on device meta: it holds no values")
        validation.check_backend(backend)
        self.backend = backend
        self.k = validation.checked_k(k, len(per_token))
        self.temperature = validation.checked_temperature(temperature)

    def _store(self, blocks: Iterator[Tensor], vocab: int, label_ids: Tensor) -> None:
        with torch.inference_mode(False):  # or backward could not save the buffers
            self.register_buffer("label_ids", label_ids.clone())
            table = WeightTable.pack(blocks, vocab, len(label_ids), label_ids.device)
        for name, tensor in table._asdict().items():
            self.register_buffer(name, tensor)

    def _run(self, logits: Tensor, with_totals: bool) -> Result:
        """The result for logits `[..., V]`, in their leading shape."""
        if registration.can_skip_the_op(logits) and logits.ndim == 2:  # the usual call, kept short
            return self._dispatcher().vote(
                logits, self.k, with_totals, self.backend, self.temperature
            )
        validation.check_logits(logits, self.log_peak, "the prepared weights")
        rows, k = as_rows(logits), validation.checked_k(self.k, logits.shape[-1])
        options = k, with_totals, self.backend, validation.checked_temperature(self.temperature)
        if registration.can_skip_the_op(logits):
            probs, totals = self._dispatcher().vote(rows, *options)
        else:
            probs, totals = registration.prepared(rows, self._table(), self.label_ids, *options)
        totals = None if totals is None else with_leading_shape(totals, logits)
        return Result(with_leading_shape(probs, logits), totals)

    def _table(self) -> WeightTable:
        return WeightTable(self.log_peak, self.tile_index, self.tiles)

    def _dispatcher(self) -> Dispatcher:
        """Gives the dispatcher for the buffers.

        The buffers are checked again whenever one has moved, as a cast through `.data` does.
        """
        addresses = tuple(map(Tensor.data_ptr, _read_by_kernels(buffers_of(self))))
        cached = self._cached
        if cached is None or cached[0] != addresses:
            self._table().check(self.label_ids)
            # These aliases keep the memory alive, so nothing else can come to lie at an address.
            *table, label_ids = held = [x.detach() for x in (*self._table(), self.label_ids)]
            if not all(tensor.is_contiguous() for tensor in held):
                raise ValueError("the table is damaged: a buffer is not contiguous")
            cached = self._cached = addresses, Dispatcher(WeightTable(*table), label_ids)
        return cached[1]

    def _check_saved(self, saved: dict[str, Tensor], options: Any) -> None:
        table = WeightTable(*(saved[name] for name in WeightTable._fields))
        try:
            table.check(saved["label_ids"])
            if not table.log_peak.is_meta:
                table.check_values(saved["label_ids"])
            self._options_in(options)
            fits = len(saved["label_ids"]) == len(self.label_ids) and self._fits(saved)
        except (TypeError, ValueError) as error:
            raise ValueError(f"the state_dict is damaged: {error}") from error
        if not fits:
            raise ValueError(f"the state_dict does not fit {self!r}")

    def _fits(self, saved: dict[str, Tensor]) -> bool:
        """Whether a sound table is for the same input."""
        return saved["log_peak"].shape == self.log_peak.shape

    def _buffers_replaced(self, values_kept: bool) -> None:
        self._cached = None
        if not values_kept:  # no tile, not even the zero one: every route refuses that
            self.tiles = self.tiles[:0].clone()

    def _options_in(self, state: Any) -> dict[str, float | None]:
        names = self._SAVED_OPTIONS
        validation.check_typed("_extra_state", state, torch.float64, getattr(state, "device", None))
        if state.shape not in ((len(names),), (len(names) - 1,)) or state.is_meta:
            raise ValueError(f"_extra_state must hold the values of {names}")
        # The temperature comes last, and a state that has none was saved with 1.
        values = [*state.tolist(), 1.0][: len(names)]
        return {
            name: None if math.isnan(value) and name != "temperature" else _CHECKS[name](value)
            for name, value in zip(names, values, strict=True)
        }

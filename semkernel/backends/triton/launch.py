"""Launching a plan's kernels with as little work on the host as can be.

The first call goes through Triton, which compiles. Later ones hand addresses straight to the
compiled kernels, since Triton's look-ups take longer than these kernels run. That leans on Triton's
internals, so with a release that has not been tested every call goes through Triton.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from semkernel._utils.private.torch import current_stream
from semkernel._utils.tensors import is_out_of_memory
from semkernel._utils.waiting import explained
from semkernel.backends.base import Operands, Result, Shape, allocator_of
from semkernel.backends.triton.plan import Launch, Plan
from semkernel.errors import BackendError

# Add a release once tests/backends/triton_launch.py passes on it. A launch with its arguments out
# of order could write anywhere, so this cannot be left to a trial at run time.
LAUNCHES_DIRECTLY = triton.__version__.startswith(("3.6.", "3.7.", "3.8.", "3.9."))

# What changes from call to call, in the order that `__call__` lists it. Scratch buffers follow.
_VARYING = ("stream", "logits", "logits_stride", "probs", "totals")
_OPERANDS = ("label_ids", "log_peak", "tile_index", "tiles", "embeddings", "embeddings_stride")

# A compiled kernel's entry point, and what picks its arguments out of a call's values.
_Step = tuple[Callable[..., None], Callable[[tuple[Any, ...]], tuple[Any, ...]]]
_DirectLaunch = tuple[tuple[Any, ...], list[_Step]]  # the values that never change, and the steps


def interpret(shape: Shape, plan: Plan, logits: Tensor, operands: Operands) -> Result:
    """Runs the plan in Triton's interpreter."""
    result = allocator_of(shape)()
    with np.errstate(all="ignore"):  # the kernels rely on infinities, as a GPU has them
        _through_triton(plan, _values_by_name(plan, logits, operands, result))
    return result


class CompiledLauncher:
    """Launches a plan's kernels on a GPU, and compiles them at the first call.

    Scratch comes from torch's allocator, so it belongs to the stream and to a captured graph.
    """

    def __init__(self, shape: Shape, plan: Plan) -> None:
        self._plan, self._device, self._allocate = plan, shape.device, allocator_of(shape)
        self._index = shape.device.index
        # One allocation serves all the scratch buffers, each from the start of a cache line.
        self._offsets, n_bytes = [], 0
        for size, dtype in plan.scratch.values():
            self._offsets.append(n_bytes)
            n_bytes += triton.cdiv(math.prod(size) * dtype.itemsize, 128) * 128
        self._allocate_scratch = functools.partial(
            torch.empty_strided, (n_bytes,), (1,), dtype=torch.uint8, device=shape.device
        )
        self._compiled: dict[bytes, _DirectLaunch | None] = {}

    def __call__(self, logits: Tensor, operands: Operands) -> Result:
        if torch.cuda.current_device() != self._index:
            with torch.cuda.device(self._index):
                return self(logits, operands)
        address, stride = logits.data_ptr(), logits.stride()[0]
        variant = _specialisation(address % 16, stride, *operands.addresses)
        probs, totals = result = self._allocate()
        if variant not in self._compiled:
            self._compiled[variant] = self._compile_and_run(logits, operands, result)
            return result
        if (direct := self._compiled[variant]) is None:
            _through_triton(self._plan, _values_by_name(self._plan, logits, operands, result))
            return result

        scratch = self._allocate_scratch()
        base, (constants, steps) = scratch.data_ptr(), direct
        values = (
            current_stream(self._device), address, stride,
            probs.data_ptr(), None if totals is None else totals.data_ptr(),
            *operands.addresses, *[base + offset for offset in self._offsets], *constants,
        )  # fmt: skip
        for run, pick in steps:
            run(*pick(values))
        return result

    def _compile_and_run(
        self, logits: Tensor, operands: Operands, result: Result
    ) -> _DirectLaunch | None:
        given = _values_by_name(self._plan, logits, operands, result)
        try:
            with explained("semkernel: Triton is compiling kernels, which it caches."):
                kernels = _through_triton(self._plan, given)
        except (torch.OutOfMemoryError, torch.AcceleratorError, MemoryError):
            raise  # not this backend's fault, and the next would fare no better
        except Exception as error:  # Triton's compiler raises many unrelated types
            if is_out_of_memory(error):  # the driver's, while it loads a kernel
                raise torch.OutOfMemoryError(str(error)) from error
            raise BackendError(f"Triton could not compile a kernel: {error}") from error
        return self._direct_launch(given, kernels) if LAUNCHES_DIRECTLY else None

    def _direct_launch(self, given: dict[str, Any], kernels: list[Any]) -> _DirectLaunch:
        # Where a table is scratch, its buffers come later in the list, and so win.
        names = [*_VARYING, *_OPERANDS, *self._plan.scratch]
        places = {name: place for place, name in enumerate(names)}
        constants: list[Any] = [kernels]  # held, since Triton unloads a kernel that nobody holds

        def place_of(constant: Any) -> int:
            constants.append(constant)
            return len(names) + len(constants) - 1

        def step(launch: Launch, kernel: Any) -> _Step:
            # `run` takes the grid, the stream, the kernel, three hooks and then the arguments.
            picked = [*map(place_of, (launch.n_programs, 1, 1)), places["stream"]]
            picked += map(place_of, (kernel.function, kernel.packed_metadata, None, None, None))
            for name, value in launch.arguments(given).items():
                varies = name in places and value is not None
                picked.append(places[name] if varies else place_of(value))
            return kernel.run, operator.itemgetter(*picked)

        steps = list(map(step, self._plan.launches, kernels))
        return tuple(constants), steps


@functools.lru_cache(maxsize=1024)
def _specialisation(*integers: int) -> bytes:
    """All that Triton looks at in addresses and strides, when it picks a compiled kernel."""
    return bytes(flag for n in integers for flag in (n % 16 == 0, n == 1))


def _values_by_name(
    plan: Plan, logits: Tensor, operands: Operands, result: Result
) -> dict[str, Any]:
    values = operands.weights._asdict() | result._asdict()
    values |= {"logits": logits, "logits_stride": logits.stride(0), "label_ids": operands.label_ids}
    values["embeddings_stride"] = operands.addresses[-1]
    for name, (size, dtype) in plan.scratch.items():
        values[name] = torch.empty(size, dtype=dtype, device=logits.device)
    return values


def _through_triton(plan: Plan, values: dict[str, Any]) -> list[Any]:
    return [
        launch.kernel[(launch.n_programs,)](*launch.arguments(values).values(), **launch.options)
        for launch in plan.launches
    ]

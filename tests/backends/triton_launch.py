"""Checks that a direct launch hands a kernel what Triton's own would, on a pretended GPU.

python -m tests.backends.triton_launch
"""

import functools
import itertools
import math
from unittest import mock

import pytest
import torch
import triton

import semkernel as sk
from benchmarks.host import pretend_to_have
from semkernel.backends import sharing
from semkernel.backends.triton import launch
from semkernel.ops import dispatch

launches = []


def check(call, *given):
    """The first call of its kind goes through Triton with tensors, and the second has addresses."""
    launches.clear()
    call()
    first = launches[:]
    launches.clear()
    result = call()
    given = {tensor.data_ptr() for tensor in given}
    places, sizes = {}, {}
    for theirs, ours in zip(first, launches, strict=True):
        assert ours[:6] == theirs[:6]  # the grid, the stream and the kernel
        assert ours[6:9] == (None, None, None)
        for tensor, address in zip(theirs[9:], ours[9:], strict=True):
            if not isinstance(tensor, torch.Tensor):
                assert address == tensor
            elif tensor.data_ptr() in given:
                assert address == tensor.data_ptr()
            else:  # an output or scratch: one aligned place for each
                assert places.setdefault(tensor.data_ptr(), address) == address
                assert address % 16 == 0
                sizes[address] = tensor.nbytes
    starts = sorted(places.values())
    assert all(a + sizes[a] <= b for a, b in itertools.pairwise(starts))
    outputs = result[:2] if isinstance(result, tuple) else [result]
    assert {tensor.data_ptr() for tensor in outputs} <= set(starts)


def check_that_it_loads_after_running_out_of_memory(logits, prepared):
    full = RuntimeError("Triton Error [CUDA]: out of memory")
    with (
        mock.patch.object(triton.runtime.driver.active.utils, "load_binary", side_effect=full),
        pytest.raises(torch.OutOfMemoryError),
    ):
        prepared.vote(logits)
    check(lambda: prepared.vote(logits), logits, *prepared.buffers())
    assert all(each[4] is not None for each in launches)


def check_that_an_untested_triton_launches_for_itself(logits, prepared):
    launch.LAUNCHES_DIRECTLY = False
    launches.clear()
    prepared.vote(logits)
    first = launches[:]
    launches.clear()
    probs = prepared.vote(logits).probs
    assert [each[:6] for each in launches] == [each[:6] for each in first]
    tensors = {x.data_ptr() for each in launches for x in each if isinstance(x, torch.Tensor)}
    assert {logits.data_ptr(), probs.data_ptr()} <= tensors


if __name__ == "__main__":
    launch.LAUNCHES_DIRECTLY = True  # whatever the release, to learn whether it may be listed
    pretend_to_have(90, lambda *arguments: launches.append(arguments))
    embeddings, ids = torch.randn(128, 16), torch.arange(3)
    logits = torch.randn(2, 9, 128)
    prepared = sk.SemanticSoftmax(embeddings, ids, k=5, backend="triton")
    check_that_it_loads_after_running_out_of_memory(logits[0].half(), prepared)
    for rows in (logits[:, 0], logits.flatten(1)[:, 1:129]):  # the second is not aligned
        check(lambda rows=rows: prepared.vote(rows), rows, *prepared.buffers())

    launches.clear()
    prepared.vote(logits[:, 0].contiguous())
    assert not any(isinstance(x, torch.Tensor) for each in launches for x in each)
    assert 9 * 128 not in launches[0][9:]  # nor the old stride

    # Every temperature has the same compiled kernels, and hands them its own values.
    kernels, rows = [each[4] for each in launches], logits[:, 0].contiguous()
    for prepared.temperature in (2.0, 0.25):
        check(lambda: prepared.vote(rows), rows, *prepared.buffers())
        assert [each[4] for each in launches] == kernels
        floats = [[x for x in each if isinstance(x, float)] for each in launches]
        scale, reach = 1 / prepared.temperature, 700 * prepared.temperature
        assert floats == [[scale], [scale, reach]]

    without_tokens = sk.SemanticSoftmax.from_weights(torch.rand(128, 3), k=5, backend="triton")
    check(lambda: without_tokens.vote(rows), rows, *without_tokens.buffers())

    for sharing.LEAST_WORK, n_kernels in ((math.inf, 3), (0, 5)):
        dispatch._routes.clear()
        rows = logits[:, -1]
        call = functools.partial(sk.semantic_softmax, rows, embeddings, ids, k=5, backend="triton")
        check(call, rows, embeddings, ids)
        assert len(launches) == n_kernels
    check_that_an_untested_triton_launches_for_itself(logits[0].bfloat16(), prepared)
    print("the same")

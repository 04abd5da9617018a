"""Runs the IR that Triton compiles for a GPU under ttsem, and prints a JSON report.

Unlike Triton's interpreter, that has a GPU's block sizes and tensor-core products. It stops at an
access out of bounds, and lists the buffers that several programs touch.
    python -m tests.backends.triton_semantics
"""

import functools
import json
import math
import sys

import torch
from ttsem import sanitize

import semkernel as sk
from semkernel import backends
from semkernel.backends import sharing
from semkernel.backends.triton import TritonBackend, launch, plan
from tests.equivalence.oracle import related_embeddings

VOCAB, DIM = 5003, 72
IS_DAMAGED = "--short-scratch" in sys.argv  # to show that this check can fail
CASES = {  # the form, rows, k, labels and type
    "prepared": ("prepared", 3, 50, 28, torch.float32),
    "dense": ("dense", 2, 200, 150, torch.bfloat16),
    "fused, a token to a program": ("fused", 1, 5, 5, torch.float16),
    "fused": ("fused", 4, 50, 5, torch.bfloat16),
    "shared": ("shared", 3, 50, 40, torch.float32),
}


class Unlaunched(TritonBackend):
    """Goes through Triton at every call, since ttsem stands in for its launch."""

    def _launcher(self, shape):
        chosen = plan.make_plan(shape, self.gpu)
        if IS_DAMAGED:
            (rows, n_groups), dtype = chosen.scratch["maxima"]
            chosen.scratch["maxima"] = plan.Buffer((rows * n_groups - 1,), dtype)
        return functools.partial(launch.interpret, shape, chosen)


def results(backend, form, batch, k, n_labels, dtype):
    torch.manual_seed(0)
    logits, embeddings = torch.randn(batch, VOCAB).to(dtype), related_embeddings(VOCAB, DIM, dtype)
    ids, options = list(range(n_labels)), {"k": k, "temperature": 2.0, "backend": backend}
    sharing.LEAST_WORK = 0 if form == "shared" else math.inf
    if form == "dense":
        module = sk.SemanticSoftmax.from_weights(torch.rand(VOCAB, n_labels), **options)
    elif form == "prepared":
        module = sk.SemanticSoftmax(embeddings, ids, tau=0.3, **options)
    else:
        return sk.semantic_softmax(logits, embeddings, ids, tau=0.3, **options)
    return torch.column_stack(module.vote(logits))


if __name__ == "__main__":
    torch.use_deterministic_algorithms(True)  # which fills new memory with NaN
    load, report = backends.load, {}
    gpu = plan.DeviceProperties(multiprocessors=4, major=8)  # small grids, and no PDL's inline PTX
    backends.load = lambda name, device: Unlaunched(gpu) if name == "triton" else load(name, device)
    for name in CASES:
        with sanitize.session(cuda_is_cpu=False, races="record") as session:
            found = results("triton", *CASES[name])
        report[name] = {
            "error": float((found - results("torch", *CASES[name])).abs().max()),
            "launches": session.launches - session.races_unchecked,
            "shared buffers": sorted({race.buffer for race in session.races}),
        }
    print(json.dumps(report))

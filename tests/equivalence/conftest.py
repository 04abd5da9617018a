"""One suite for every backend and both forms.

Without a GPU, Triton runs in its interpreter and the CUDA source in tests/emulator.
SEMKERNEL_TEST_TARGETS, a comma-separated list, narrows the run.
"""

import os
from dataclasses import dataclass
from importlib.util import find_spec

import pytest
import torch

import semkernel as sk
from semkernel import backends
from semkernel.backends.cpu import CpuBackend
from tests import emulator
from tests.conftest import require
from tests.equivalence.oracle import assert_matches_reference

HAS_GPU = torch.cuda.is_available()
TARGETS = ["torch", "cpu", "portable", "triton", "cuda", *["torch_gpu"] * HAS_GPU]
if chosen := os.environ.get("SEMKERNEL_TEST_TARGETS"):
    TARGETS = chosen.split(",")


@dataclass
class Target:
    backend: str
    device: str
    simulated: bool = False

    def prepare(self, embeddings, ids, **options):
        return sk.SemanticSoftmax(embeddings.to(self.device), ids, backend=self.backend, **options)

    def prepare_from_weights(self, weights, ids, **options):
        weights = weights.to(self.device)
        return sk.SemanticSoftmax.from_weights(weights, ids, backend=self.backend, **options)


@dataclass
class Operator:
    target: Target
    form: str

    def bind(self, embeddings, ids, **options):
        """A function of logits that are already on the device."""
        if self.form == "prepared":
            return self.target.prepare(embeddings, ids, **options)
        embeddings, backend = embeddings.to(self.target.device), self.target.backend
        return lambda z: sk.semantic_softmax(z, embeddings, ids, backend=backend, **options)

    def __call__(self, logits, embeddings, ids, **options):
        return self.bind(embeddings, ids, **options)(logits.to(self.target.device)).cpu()

    def check(self, logits, embeddings, ids, **options):
        logits, embeddings = logits.to(self.target.device), embeddings.to(self.target.device)
        probs = self.bind(embeddings, ids, **options)(logits)
        assert_matches_reference(probs, logits, embeddings, ids, **options)
        return probs.cpu()


def substitute(monkeypatch, name, backend):
    load = backends.load
    monkeypatch.setattr(backends, "load", lambda n, d: backend if n == name else load(n, d))


@pytest.fixture(params=TARGETS)
def target(request, monkeypatch):
    name = request.param
    if name == "portable":
        substitute(monkeypatch, "cpu", CpuBackend(allow_avx2=False))
        return Target("cpu", "cpu")
    if name in ("torch", "cpu"):
        return Target(name, "cpu")
    if name == "triton":
        require(find_spec("triton"), "Triton")
    if HAS_GPU:
        return Target(name.removesuffix("_gpu"), "cuda")
    if request.node.get_closest_marker("large"):
        pytest.skip("real shapes need a GPU on this backend")
    if name == "cuda":
        require(emulator.AVAILABLE, "g++ on x86-64")
        substitute(monkeypatch, "cuda", emulator.backend())
    return Target(name, "cpu", simulated=True)


@pytest.fixture(params=["fused", "prepared"])
def op(request, target):
    return Operator(target, request.param)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)

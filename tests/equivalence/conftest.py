"""One suite for every backend and both forms.

Without a GPU, Triton runs in its interpreter and the CUDA source in tests/emulator. "cpu" is the
best instruction set of this processor, and NEON runs under qemu where it is not native.
SEMKERNEL_TEST_TARGETS, a comma-separated list, narrows the run.
"""

import math
import os
from dataclasses import dataclass
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

import semkernel as sk
from semkernel import backends
from semkernel.backends import cpu, proof, sharing
from semkernel.ops import dispatch
from tests import arm, emulator
from tests.backends import triton_interpreter
from tests.conftest import require, require_program
from tests.equivalence.oracle import assert_matches_reference

HAS_GPU = torch.cuda.is_available()
TARGETS = ["torch", "cpu", "avx2", "neon", "portable", "triton", "cuda", *["torch_gpu"] * HAS_GPU]
if chosen := os.environ.get("SEMKERNEL_TEST_TARGETS"):
    TARGETS = chosen.split(",")
SLOW = {"triton", "neon"}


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

    def spy(self, monkeypatch):
        """A list that gets the logits of each call that reaches the backend."""
        backend, seen = (
            backends.load(self.target.backend, torch.empty(0).to(self.target.device).device),
            [],
        )

        def launcher(shape):
            launch = backend.launcher(shape)
            return lambda logits, operands: seen.append(logits) or launch(logits, operands)

        spying = SimpleNamespace(unsupported_reason=backend.unsupported_reason, launcher=launcher)
        substitute(monkeypatch, self.target.backend, spying)
        monkeypatch.setattr(proof, "is_needed", lambda *_: False)
        return seen

    def check(self, logits, embeddings, ids, **options):
        logits, embeddings = logits.to(self.target.device), embeddings.to(self.target.device)
        probs = self.bind(embeddings, ids, **options)(logits)
        assert_matches_reference(probs, logits, embeddings, ids, **options)
        return probs.cpu()


def substitute(monkeypatch, name, backend):
    load = backends.load
    monkeypatch.setattr(backends, "load", lambda n, d: backend if n == name else load(n, d))


@pytest.fixture
def target(request, monkeypatch):
    name = request.param
    monkeypatch.setattr(dispatch, "_routes", {})  # they hold the backend of another test
    if name in cpu.ISAS:
        is_native = name in cpu.supported_isas(cpu.library())
        substitute(
            monkeypatch,
            "cpu",
            cpu.CpuBackend(cpu.library(), name) if is_native else _emulated(name, request),
        )
        return Target("cpu", "cpu", simulated=not is_native)
    if name in ("torch", "cpu"):
        return Target(name, "cpu")
    if name == "triton":
        require(find_spec("triton"), "Triton")
    if HAS_GPU:
        return Target(name.removesuffix("_gpu"), "cuda")
    if request.node.get_closest_marker("large"):
        pytest.skip("real shapes need a GPU on this backend")
    if name == "triton":
        triton_interpreter.speed_up()
    if name == "cuda":
        require(emulator.AVAILABLE, "g++ on x86-64")
        substitute(monkeypatch, "cuda", emulator.backend())
    return Target(name, "cpu", simulated=True)


def _emulated(isa, request):
    if isa != "neon":
        pytest.skip(f"this processor lacks {isa}")
    if "test_large_shapes" in request.node.name:
        pytest.skip("too slow under qemu")
    require_program(arm.COMPILER)
    require_program(arm.EMULATOR)
    return arm.backend()


def pytest_generate_tests(metafunc):
    targets = TARGETS
    if metafunc.module.__name__.endswith(
        ("manners", "linear")
    ):  # no instruction set bears on these
        targets = [name for name in TARGETS if name not in cpu.ISAS]
    if "op" in metafunc.fixturenames:
        forms = [(name, form) for name in targets for form in ("fused", "prepared")]
        # A GPU backend has two sets of kernels for the fused form, and small shapes reach only one.
        forms += [(name, "shared") for name in targets if name in ("triton", "cuda")]
        metafunc.parametrize(("target", "op"), [_case(*each) for each in forms], indirect=True)
    elif "target" in metafunc.fixturenames:
        metafunc.parametrize("target", list(map(_case, targets)), indirect=True)


def _case(name, *form):
    return pytest.param(name, *form, marks=pytest.mark.slow if name in SLOW else ())


@pytest.fixture
def op(request, target, monkeypatch):
    if request.param != "prepared":
        monkeypatch.setattr(sharing, "LEAST_WORK", 0 if request.param == "shared" else math.inf)
    return Operator(target, "prepared" if request.param == "prepared" else "fused")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)

"""What "auto" picks, and how it falls back. The backends and their faults are staged."""

from types import SimpleNamespace

import pytest
import torch

import semkernel as sk
from semkernel import backends
from semkernel.backends import choice, cuda, proof
from semkernel.backends.base import Shape
from semkernel.ops import dispatch

GPU = torch.device("cuda", 0)
SMALL, LARGE = 1, 1024  # rows


@pytest.fixture
def stage(monkeypatch):
    """Backends that only note their launches."""
    stage = SimpleNamespace(unbuildable=set(), raises={}, launched=[], capturing=False)
    stage.capability, stage.is_built = (9, 0), True

    def load(name, device):
        if name in stage.unbuildable:
            raise sk.BackendError(f"{name} would not compile")

        def launch(logits, operands):
            if name in stage.raises:
                raise stage.raises.pop(name)
            stage.launched.append(name)
            return name

        return SimpleNamespace(unsupported_reason=lambda shape: None, launcher=lambda _: launch)

    monkeypatch.setattr(backends, "load", load)
    monkeypatch.setattr(choice, "_failed", set())
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: stage.capturing)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: stage.capability)
    monkeypatch.setattr(cuda, "is_cached", lambda *_: stage.is_built)
    monkeypatch.setattr(proof, "is_needed", lambda *_: False)
    yield stage
    choice._has_cuda.cache_clear()


def route(name="auto", device=GPU, batch=LARGE):
    return choice.choose(name, Shape(device, batch, 151_936, 50, 3, 1, torch.float32))


def answerer(**options):
    return route(**options).launch(None, None)


def test_order_of_preference(stage):
    devices = GPU, torch.device("cpu"), torch.device("mps")
    assert [answerer(device=device) for device in devices] == ["triton", "cpu", "torch"]


def test_a_small_call_takes_cuda_when_eager_and_triton_in_a_graph(stage):
    small = route(batch=SMALL)
    assert [small.launch(None, None), small.launch(None, None), small.backend] == ["cuda"] * 3
    assert stage.launched == ["triton", "cuda", "cuda"]  # Triton is ready for a capture
    stage.capturing = True
    assert small.launch(None, None) == "triton"


@pytest.mark.parametrize(("n_labels", "expected"), [(28, "cuda"), (1000, "triton")])
def test_a_large_product_is_no_small_call(stage, n_labels, expected):
    shape = Shape(GPU, 8, 151_936, 50, n_labels, 1, torch.float16, False, 0, torch.float16, 2048)
    assert choice.choose("auto", shape).launch(None, None) == expected


def test_a_small_call_builds_nothing_and_takes_triton_quietly(stage):
    stage.is_built = False
    assert [answerer(batch=SMALL), stage.launched] == ["triton", ["triton"] * 2]


@pytest.mark.parametrize("batch", [SMALL, LARGE])
def test_a_t4_takes_cuda(stage, batch):
    stage.capability, stage.is_built = (7, 5), False
    assert [answerer(batch=batch), stage.launched] == ["cuda", ["cuda"]]


@pytest.mark.parametrize(
    ("message", "kind"), [(b"out of memory", torch.OutOfMemoryError), (b"bad", sk.BackendError)]
)
def test_a_cuda_launch_that_lacks_memory_is_no_failure_of_the_backend(message, kind):
    library = SimpleNamespace(semkernel_scratch_bytes=lambda *_: 1)
    library.semkernel_launch = lambda *_: message
    shape = Shape(torch.device("cpu"), 1, 100, 50, 3, 1, torch.float32)
    with pytest.raises(kind):
        cuda.CudaBackend(library, 1, False).launch_on_stream(shape)(b"", 0)


@pytest.mark.parametrize("batch", [SMALL, LARGE])
def test_cuda_takes_over_from_triton_and_says_so_once(stage, batch):
    stage.unbuildable.add("triton")
    with pytest.warns(sk.SemkernelWarning, match="to 'cuda': triton would not compile") as caught:
        assert [answerer(batch=batch), answerer(batch=batch)] == ["cuda", "cuda"]
    assert len(caught) == 1


def test_a_failure_to_compile_at_the_first_launch_counts_on_that_device_only(stage):
    stage.raises["triton"] = sk.BackendError("ptxas failed")
    with pytest.warns(sk.SemkernelWarning, match="on cuda:0 .* ptxas failed"):
        assert [answerer(), answerer()] == ["cuda", "cuda"]
    assert answerer(device=torch.device("cuda", 1)) == "triton"


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, MemoryError, TypeError, ValueError])
def test_no_other_error_is_held_against_a_backend(stage, error):
    stage.raises["triton"] = error()
    with pytest.raises(error):
        answerer()
    assert answerer() == "triton"


def test_a_backend_asked_for_by_name_raises(stage):
    stage.unbuildable.add("triton")
    with pytest.raises(sk.BackendError, match="would not compile"):
        route("triton")


@pytest.mark.parametrize("batch", [SMALL, LARGE])
def test_rocm_gets_pytorch_without_a_warning(stage, monkeypatch, batch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert answerer(batch=batch) == "torch"


def test_past_a_limit_auto_takes_another_route_and_a_name_is_refused(monkeypatch):
    monkeypatch.setattr("semkernel.backends.cpu.MAX_VOCAB", 5)
    monkeypatch.setattr(dispatch, "_routes", {})
    embeddings = torch.eye(10)
    assert sk.SemanticSoftmax(embeddings, [0, 1]).backend_in_use() == "torch"
    with pytest.raises(ValueError, match="at most 5 tokens, got 10"):
        sk.semantic_softmax(torch.zeros(10), embeddings, [0, 1], backend="cpu")


def test_one_launcher_serves_every_row_stride(monkeypatch):
    chosen, choose = [], choice.choose
    monkeypatch.setattr(dispatch, "_routes", {})
    monkeypatch.setattr(choice, "choose", lambda *a: chosen.append(a) or choose(*a))
    embeddings = torch.eye(10)
    prepared = sk.SemanticSoftmax(embeddings, [0, 1])
    for length in range(1, 6):
        logits = torch.randn(2, length, 10)[:, -1]
        torch.testing.assert_close(prepared(logits), logits[:, :2].softmax(-1))
        torch.testing.assert_close(
            sk.semantic_softmax(logits, embeddings, [0, 1]), prepared(logits)
        )
    assert len(chosen) == 2  # one for each form

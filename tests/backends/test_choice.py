"""What "auto" picks, and how it falls back. The faults are staged."""

import pytest
import torch

import semkernel as sk
from semkernel import backends
from semkernel.backends import pytorch

GPU = torch.device("cuda", 0)


@pytest.fixture
def broken(monkeypatch):
    names = set()

    def load(name, device):
        if name in names:
            raise sk.BackendError(f"{name} would not compile")
        return pytorch

    monkeypatch.setattr(backends, "load", load)
    monkeypatch.setattr(backends, "_failed", set())
    return names


def chosen(name="auto", device=GPU, call=lambda backend: None):
    return backends.run(name, device, 1000, 50, 3, call).backend


def test_order_of_preference(broken):
    devices = GPU, torch.device("cpu"), torch.device("mps")
    assert [chosen(device=device) for device in devices] == ["triton", "cpu", "torch"]


def test_cuda_takes_over_from_triton_and_says_so_once(broken):
    broken.add("triton")
    with pytest.warns(sk.SemkernelWarning, match="to 'cuda': triton would not compile") as caught:
        assert [chosen(), chosen()] == ["cuda", "cuda"]
    assert len(caught) == 1


def test_a_failure_at_the_first_launch_falls_back_too(broken):
    outcomes = iter([lambda: 1 / 0, lambda: None])
    with pytest.warns(sk.SemkernelWarning, match="division by zero"):
        assert chosen(call=lambda backend: next(outcomes)()) == "cuda"


def test_a_backend_asked_for_by_name_raises(broken):
    broken.add("triton")
    with pytest.raises(sk.BackendError, match="would not compile"):
        chosen("triton")


def test_running_out_of_memory_is_not_held_against_a_backend(broken):
    def exhaust(backend):
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        chosen(call=exhaust)
    assert chosen() == "triton"


def test_past_a_limit_auto_takes_another_route_and_a_name_is_refused(monkeypatch):
    monkeypatch.setattr("semkernel.backends.cpu.MAX_VOCAB", 5)
    embeddings = torch.eye(10)
    assert sk.SemanticSoftmax(embeddings, [0, 1]).backend_in_use() == "torch"
    with pytest.raises(ValueError, match="at most 5 tokens, got 10"):
        sk.semantic_softmax(torch.zeros(10), embeddings, [0, 1], backend="cpu")

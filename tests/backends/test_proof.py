"""A GPU route proves itself at first use. Here the CPU poses as a GPU whose kernels are faulty."""

import functools
from types import SimpleNamespace

import pytest
import torch

import semkernel as sk
from semkernel import backends
from semkernel.backends import choice, proof, pytorch
from semkernel.cli import diagnosis
from semkernel.ops import dispatch
from tests.equivalence.oracle import DTYPES, related_embeddings

VOCAB, IDS = 1000, [5, 6, 7]
EMBEDDINGS = related_embeddings(VOCAB, 16)
FAULTS = {  # each spoils the result of the launch with some number, given its logits
    "every launch": lambda result, n, logits: result.probs.fill_(3e-41),
    "the direct launch": lambda result, n, logits: n and result.probs.mul_(1.1),
    "the last row": lambda result, n, logits: result.probs[-1].fill_(torch.nan),
    "the sum of votes": lambda result, n, logits: result.totals[:, 0].add_(0.01),
    "the logsumexp": lambda result, n, logits: result.totals[:, 1].add_(0.01),
    "all but zeros": lambda result, n, logits: logits.any() and result.probs.zero_(),
}


@pytest.fixture
def gpu(monkeypatch):
    gpu = SimpleNamespace(fault=lambda *_: None, launches=[])
    native = backends.load("cpu", torch.device("cpu"))

    def launch(inner, earlier, logits, operands):
        gpu.fault(result := inner(logits, operands), len(earlier), logits)
        earlier.append(gpu.launches.append(logits))
        return result

    faulty = SimpleNamespace(
        unsupported_reason=native.unsupported_reason,
        launcher=lambda shape: functools.partial(launch, native.launcher(shape), []),
    )
    load = backends.load
    monkeypatch.setattr(backends, "load", lambda n, d: faulty if n == "cpu" else load(n, d))
    monkeypatch.setattr(proof, "is_needed", lambda name, shape: name != "torch")
    monkeypatch.setattr(choice, "_failed", set())
    monkeypatch.setattr(proof, "_proven", set())
    monkeypatch.setattr(dispatch, "_routes", {})
    return gpu


def prepared(backend="auto"):
    return sk.SemanticSoftmax(EMBEDDINGS, IDS, tau=0.3, backend=backend)


def assert_right(vote, logits):
    torch.testing.assert_close(vote, prepared("torch").vote(logits), atol=1e-4, rtol=0)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_kernel_is_found_at_first_use_and_never_answers(gpu, fault):
    gpu.fault, module, warm_up = FAULTS[fault], prepared(), torch.zeros(100, VOCAB)
    with pytest.warns(sk.SemkernelWarning, match="falls back to 'torch': on trial") as caught:
        found = [(module.vote(z), z) for z in (warm_up, torch.randn(100, VOCAB), warm_up[:3])]
    for vote, logits in found:
        assert_right(vote, logits)
    assert len(caught) == 1
    assert module.backend_in_use() == "torch"


@pytest.mark.parametrize("fault", FAULTS)
def test_by_name_it_raises_each_time_and_doctor_calls_it_wrong(gpu, fault):
    gpu.fault = lambda result, *rest: result.totals is not None and FAULTS[fault](result, *rest)
    for _ in range(2):
        with pytest.raises(sk.BackendError, match="where PyTorch gives"):
            prepared("cpu").vote(torch.zeros(2, VOCAB))
    assert diagnosis.examine("cpu").status == "wrong"


@pytest.mark.parametrize("fault", ["the direct launch", "the sum of votes", "the logsumexp"])
def test_doctor_finds_those_against_the_reference_too(gpu, fault, monkeypatch):
    monkeypatch.setattr(proof, "is_needed", lambda name, shape: False)
    assert diagnosis.examine("cpu").status == "works"
    gpu.fault = lambda result, *rest: result.totals is not None and FAULTS[fault](result, *rest)
    assert diagnosis.examine("cpu").status == "wrong"


def test_the_fused_form_is_tried_too_and_its_failure_ends_the_trust_in_other_shapes(gpu):
    module, logits = prepared(), torch.randn(4, VOCAB)
    module.vote(logits)
    gpu.fault = FAULTS["every launch"]
    with pytest.warns(sk.SemkernelWarning, match="on trial"):
        probs = sk.semantic_softmax(logits, EMBEDDINGS, IDS, tau=0.3)
    torch.testing.assert_close(probs, prepared("torch")(logits))
    assert_right(module.vote(logits), logits)


def test_each_alignment_is_tried_once_in_little_memory_and_with_its_own_random_numbers(gpu):
    module, wide = prepared(), torch.randn(500, 1024)
    for logits in wide[:, :VOCAB], wide[:, 1 : VOCAB + 1], wide[:, :VOCAB].contiguous():
        gpu.launches.clear()
        state = torch.get_rng_state()
        module(logits), module(logits)
        assert torch.get_rng_state().equal(state)
        trial, again, *real = gpu.launches
        assert trial is again
        assert [each is logits for each in real] == [True, True]
        assert trial.data_ptr() % 16 == logits.data_ptr() % 16
        assert trial.stride(0) % 16 == logits.stride(0) % 16
        assert trial.untyped_storage().nbytes() < logits.nbytes / 10


def test_another_table_of_the_same_shape_is_not_tried_again(gpu):
    for tau in 0.3, 0.5:
        sk.SemanticSoftmax(EMBEDDINGS, IDS, tau=tau)(torch.zeros(VOCAB))
    assert len(gpu.launches) == 3 + 1


@pytest.mark.parametrize("batch", [1, 8, 100])
@pytest.mark.parametrize("fault", ["dot products", "the last tile", "a short list"])
def test_a_subtle_fault_shows_although_few_tokens_vote(gpu, monkeypatch, batch, fault):
    torch.manual_seed(0)
    embeddings, ids = torch.randn(20_000, 64), torch.arange(40)
    embeddings[40:240] = 0.1 * embeddings[40:240] + embeddings[:40].repeat(5, 1)
    other = torch.cat([embeddings[:40], torch.randn(len(embeddings) - 40, 64)])

    def wrong(shape):
        solve = pytorch.launcher(shape._replace(k=10) if fault == "a short list" else shape)

        def launch(logits, operands):
            if fault == "dot products":
                operands = operands._replace(weights=operands.weights._replace(embeddings=other))
            result = solve(logits, operands)
            result.probs[:, 32:] *= fault != "the last tile"
            return result

        return launch

    monkeypatch.setattr(backends.load("cpu", None), "launcher", wrong)
    logits = torch.zeros(batch, len(embeddings))
    with pytest.raises(sk.BackendError, match="on trial"):
        sk.semantic_softmax(logits, embeddings, ids, backend="cpu")
    if fault != "dot products":
        with pytest.raises(sk.BackendError, match="on trial"):
            sk.SemanticSoftmax(embeddings, ids, backend="cpu")(logits)


def test_a_gpu_too_full_for_pytorchs_result_still_gets_its_trial(gpu, monkeypatch):
    errors, solve = [torch.OutOfMemoryError()], pytorch.prepared

    def once_full(*arguments):
        if errors:
            raise errors.pop()
        return solve(*arguments)

    monkeypatch.setattr(pytorch, "prepared", once_full)
    prepared("cpu")(torch.zeros(VOCAB))
    assert (len(gpu.launches), errors) == (3, [])


def test_invalid_labels_prove_nothing_and_are_not_held_against_a_kernel(gpu):
    logits, valid = torch.randn(2, VOCAB), torch.tensor(IDS)
    with pytest.raises(ValueError, match="1005"):
        sk.semantic_softmax(logits, EMBEDDINGS, valid + VOCAB)
    gpu.fault = FAULTS["every launch"]
    with pytest.warns(sk.SemkernelWarning, match="on trial"):
        sk.semantic_softmax(logits, EMBEDDINGS, valid)


def test_embeddings_outside_the_contract_are_named_and_not_held_against_a_kernel(gpu):
    with pytest.raises(ValueError, match="norm from 1e-15 to 1e15, but row 0"):
        sk.semantic_softmax(torch.zeros(2, VOCAB), EMBEDDINGS * 1e30, IDS, tau=0.3)
    assert prepared().backend_in_use() == "cpu"


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("temperature", [1e-30, 0.01, 1, 1e30])
@pytest.mark.parametrize(("k", "tau"), [(1, 0.0), (50, 0.999999), (None, 0.8)])
def test_a_sound_kernel_passes_at_the_edges_of_the_contract(gpu, dtype, temperature, k, tau):
    logits, embeddings = torch.zeros(9, VOCAB, dtype=dtype), EMBEDDINGS.to(dtype)
    options = {"k": k, "temperature": temperature, "backend": "cpu"}
    sk.semantic_softmax(logits, embeddings, IDS, tau=tau, **options)
    sk.SemanticSoftmax(embeddings, IDS, tau=tau, **options).vote(logits)
    sk.SemanticSoftmax.from_weights(torch.zeros(VOCAB, 3), **options).vote(logits)
    assert len(gpu.launches) == 3 * 3

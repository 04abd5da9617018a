"""Registration, compilation, gradients and the module's behaviour."""

import copy
import io
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad

import semkernel as sk
from semkernel import reference
from tests.equivalence.oracle import assert_close, assert_matches_reference, related_embeddings

IDS = [[3, 4], [50, 50], [77, 9]]


@pytest.fixture
def inputs(target):
    return torch.randn(2, 100).to(target.device), related_embeddings(100, 8).to(target.device)


@pytest.mark.slow
def test_opcheck(op, inputs):
    logits, embeddings = (tensor.requires_grad_() for tensor in inputs)
    prepared = op.target.prepare(embeddings, IDS, k=9, tau=0.3)
    if op.form == "fused":
        arguments = (logits, embeddings, prepared.label_ids, 9, 0.3, prepared.backend, 2.0)
        report = torch.library.opcheck(torch.ops.semkernel.semantic_softmax, arguments)
    else:
        table = (prepared.log_peak, prepared.tile_index, prepared.tiles, prepared.label_ids)
        arguments = (logits, *table, 9, True, prepared.backend, 2.0)
        report = torch.library.opcheck(torch.ops.semkernel.prepared_vote, arguments)
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.slow
def test_compiles_as_one_graph(op, inputs):
    logits, embeddings = inputs
    torch.compiler.reset()
    compiled = torch.compile(op.bind(embeddings, IDS, k=9, tau=0.3), fullgraph=True)
    for rows in (logits, logits.repeat(2, 1)):
        assert_matches_reference(compiled(rows), rows, embeddings, IDS, k=9, tau=0.3)


@pytest.mark.slow
def test_a_compiled_call_follows_the_temperature():
    logits, embeddings = torch.randn(2, 100), related_embeddings(100, 8)
    prepared = sk.SemanticSoftmax(embeddings, IDS, tau=0.3)

    def both(z, temperature):
        fused = sk.semantic_softmax(z, embeddings, IDS, tau=0.3, temperature=temperature)
        return fused, prepared(z)

    torch.compiler.reset()
    compiled = torch.compile(both, fullgraph=True)
    for temperature in (2.0, 0.5, 1.0, 3.0):
        prepared.temperature = temperature
        for probs in compiled(logits, temperature):
            assert_matches_reference(
                probs, logits, embeddings, IDS, tau=0.3, temperature=temperature
            )


@pytest.mark.slow
@pytest.mark.parametrize("ids", [IDS, None])
def test_an_exported_program_keeps_the_temperature(ids):
    logits, weights = torch.randn(2, 100), torch.rand(100, 3)
    prepared, file = sk.SemanticSoftmax.from_weights(weights, ids, temperature=2), io.BytesIO()
    torch.export.save(torch.export.export(prepared, (logits,)), file)
    program = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert_close(program(logits), reference.weighted_vote(logits / 2, weights, ids))


@pytest.mark.parametrize("k", [9, None])
def test_gradients_match_the_reference(op, inputs, k):
    logits, embeddings = inputs
    embeddings[20], logits[:, 20] = 0, 5  # a padding row among the top k
    ours = [tensor.clone().requires_grad_() for tensor in inputs]
    theirs = [tensor.double().requires_grad_() for tensor in inputs]
    op.bind(ours[1], IDS, k=k, tau=0.3)(ours[0])[:, 0].sum().backward()
    reference.semantic_softmax(*theirs, IDS, k=k, tau=0.3)[:, 0].sum().backward()
    assert_close(ours[0].grad, theirs[0].grad)
    if op.form == "prepared":
        assert ours[1].grad is None
    else:
        assert_close(ours[1].grad, theirs[1].grad)
        assert (ours[1].grad[20] == 0).all()


@pytest.mark.parametrize("form", ["fused", "prepared", "linear", "op"])
@pytest.mark.parametrize("temperature", [1.0, 2.5])
def test_forward_mode_and_torch_func_match_the_reference(form, temperature):
    embeddings = related_embeddings(100, 8)
    x, k = (torch.randn(2, 8), None) if form == "linear" else (torch.randn(2, 100), 9)
    options = {"tau": 0.3, "temperature": temperature}
    ours = {
        "fused": lambda z: sk.semantic_softmax(z, embeddings, IDS, k=k, **options),
        "prepared": sk.SemanticSoftmax(embeddings, IDS, k=k, **options),
        "linear": sk.LinearSemanticSoftmax(embeddings, IDS, **options),
        "op": lambda z: torch.ops.semkernel.semantic_softmax(
            z, embeddings, torch.tensor(IDS), k, 0.3, "auto", temperature
        ),
    }[form]
    tangent = torch.randn_like(x)

    def theirs(x):
        logits = x @ embeddings.T if form == "linear" else x
        return reference.semantic_softmax(logits / temperature, embeddings, IDS, k=k, tau=0.3)

    def dual(function):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(x, tangent))).tangent

    def gradient(function):
        return torch.func.grad(lambda rows: function(rows)[:, 0].sum())

    for transform in (
        dual,
        lambda function: torch.vmap(function)(x[:, None]),
        lambda function: torch.func.jvp(function, (x,), (tangent,))[1],
        lambda function: gradient(function)(x),
        lambda function: torch.func.jacrev(function)(x),
        lambda function: torch.func.jacfwd(function)(x),
        lambda function: torch.vmap(gradient(function))(x[:, None]),
        lambda function: torch.func.jacfwd(gradient(function))(x),
    ):
        expected = transform(theirs)
        assert expected.abs().max() > 1e-3
        assert_close(transform(ours), expected)


def test_forward_mode_through_the_embeddings():
    logits, embeddings, tangent = (
        torch.randn(2, 100),
        related_embeddings(100, 8),
        torch.randn(100, 8),
    )
    ours, theirs = (
        torch.func.jvp(partial(f, logits, label_token_ids=IDS, tau=0.3), (embeddings,), (tangent,))[
            1
        ]
        for f in (sk.semantic_softmax, reference.semantic_softmax)
    )
    assert_close(ours, theirs)


def test_gradient_when_the_logits_come_from_the_embeddings():
    hidden, grads = torch.randn(2, 8), []
    for function in (sk.semantic_softmax, reference.semantic_softmax):
        embeddings = related_embeddings(100, 8) if not grads else grads[0][0].detach()
        embeddings.requires_grad_()
        function(hidden @ embeddings.T, embeddings, IDS, tau=0.3)[:, 0].sum().backward()
        grads.append((embeddings, embeddings.grad))
    assert_close(grads[0][1], grads[1][1])


def test_a_nan_row_passes_no_nan_gradient_to_the_embeddings():
    logits, embeddings = torch.randn(2, 100), related_embeddings(100, 8).requires_grad_()
    logits[0, 5] = torch.nan
    both, alone = (
        torch.autograd.grad(sk.semantic_softmax(z, embeddings, IDS, tau=0.3)[-1, 0], embeddings)[0]
        for z in (logits, logits[1:])
    )
    assert_close(both, alone)


def test_vote_is_differentiable_even_if_prepared_in_inference_mode():
    logits, weights = torch.randn(2, 100, requires_grad=True), torch.rand(100, 3)
    with torch.inference_mode():
        prepared = sk.SemanticSoftmax.from_weights(weights, IDS, k=None)
    vote = prepared.vote(logits)
    expected = (logits.softmax(-1) @ weights).sum(-1).log() + 2 * logits.logsumexp(-1)
    assert_close(
        torch.autograd.grad((vote.log_total + 2 * vote.logsumexp).sum(), logits)[0],
        torch.autograd.grad(expected.sum(), logits)[0],
    )


def test_forward_runs_the_chosen_backend_when_gradients_are_needed(op, inputs, monkeypatch):
    logits, embeddings = (torch.nn.Parameter(tensor) for tensor in inputs)
    calls = op.spy(monkeypatch)
    assert op.bind(embeddings, IDS, tau=0.3)(logits).requires_grad
    assert len(calls) == 1


def test_autocast_and_default_dtype_do_not_reach_the_result(op, inputs):
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast(op.target.device, torch.bfloat16):
            op.check(*inputs, IDS, tau=0.3)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("bad_id", [-1, 100, 2**40, 20])
def test_bad_ids_give_nan_where_a_check_would_break_the_graph(target, inputs, bad_id):
    logits, embeddings = inputs
    embeddings[20] = 0
    ids = torch.tensor([[1], [bad_id], *[[2]] * 40], device=target.device)
    for k in (1, 100):
        probs = torch.ops.semkernel.semantic_softmax(
            logits, embeddings, ids, k, 0.3, target.backend
        )
        assert probs.isnan().all()


def test_prepared_form_keeps_float32_and_its_own_copy(target, inputs):
    logits, embeddings = inputs
    ids = torch.tensor(IDS, device=target.device)
    prepared = target.prepare(embeddings, ids, tau=0.3)
    expected = prepared(logits)
    embeddings.zero_(), ids.zero_()
    torch.nn.Sequential(prepared).half().to(torch.bfloat16).double().type(torch.float16)
    assert prepared.tiles.dtype == torch.float32
    assert torch.equal(prepared(logits), expected)


def test_prepared_form_can_be_copied_and_saved():
    logits, embeddings = torch.randn(2, 100), related_embeddings(100, 8)
    prepared, file = sk.SemanticSoftmax(embeddings, IDS, tau=0.3), io.BytesIO()
    torch.save(prepared.state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()))
    other = sk.SemanticSoftmax(embeddings, [0, 1, 2], tau=0.99)
    other.load_state_dict(state)
    assert torch.equal(other(logits), prepared(logits))
    assert torch.equal(copy.deepcopy(prepared)(logits), prepared(logits))
    state["tile_index"][5] = 10**6
    with pytest.raises(ValueError, match="damaged"):
        other.load_state_dict(state)


def test_weights_of_gives_back_the_table():
    embeddings, ids = related_embeddings(100, 8), list(range(40))
    weights = sk.SemanticSoftmax(embeddings, ids, tau=0.7).weights_of(torch.arange(100))
    assert_close(weights, reference.semantic_weights(embeddings.double(), ids, tau=0.7))

"""The temperature, and tables whose labels have no tokens of their own."""

import math

import pytest
import torch

import semkernel as sk
from semkernel import reference
from tests.equivalence.oracle import (
    DTYPES,
    assert_close,
    assert_matches_reference,
    hard_rows,
    related_embeddings,
)

INF, NAN = math.inf, math.nan
IDS = [[3, 4], [50], [77, 9]]


def plain_vote(logits, weights, k, temperature):
    """The equations with no code of the package, for rows where somebody votes."""
    z = logits.double() / temperature
    top = z.argsort(descending=True, stable=True)[:, :k]
    s = (z.softmax(-1).gather(1, top)[..., None] * weights.double()[top]).sum(1)
    return s / s.sum(-1, keepdim=True), s.sum(-1).log(), z.logsumexp(-1)


def assert_vote_is_close(vote, expected):
    for found, wanted in zip(vote, expected, strict=True):
        assert_close(found, wanted)


@pytest.mark.parametrize("temperature", [1e-30, 0.03, 0.7, 2, 1e30])
@pytest.mark.parametrize("k", [1, 20, None])
def test_the_reference_divides_the_logits(temperature, k):
    logits, embeddings = hard_rows(100).double(), related_embeddings(100, 8).double()
    for function in (
        lambda z, **options: reference.semantic_softmax(z, embeddings, IDS, k=k, **options),
        lambda z, **options: reference.constrained_softmax(z, IDS, **options),
    ):
        # Unshifted, rounding at 1e32 would swallow the log of a label's number of tokens.
        scaled = logits - logits[:, [3, 4, 50, 77, 9]].amax(-1, keepdim=True).nan_to_num(0, 0, 0)
        expected = function(scaled / temperature)
        torch.testing.assert_close(
            function(logits, temperature=temperature), expected, equal_nan=True
        )


@pytest.mark.quick
def test_worked_case(op):
    logits = torch.tensor([1.0, 4, 9, 0.25]).log()  # at temperature 2 the votes are 1, 2, 3 and 0.5
    embeddings = torch.tensor([[2.0, 0], [0, 5], [4, 3], [3, 4]])
    s = torch.tensor([1 * 0.5 + 3 * 0.3, 2 * 0.5 + 3 * 0.1])
    assert_close(op(logits, embeddings, [0, 1], k=3, tau=0.5, temperature=2), s / s.sum())


@pytest.mark.parametrize(
    ("temperature", "k", "dtype"),
    [(0.3, 50, DTYPES[0]), (2.0, 200, DTYPES[1]), (37.5, 7, DTYPES[2]), (1.7, None, DTYPES[0])],
    ids=str,
)
def test_hard_rows(op, temperature, k, dtype):
    logits, embeddings = hard_rows(600).to(dtype), related_embeddings(600, 8)
    options = {"k": k, "tau": 0.3, "temperature": temperature}
    expected = reference.semantic_softmax(logits.double(), embeddings.double(), IDS, **options)
    assert_close(op.check(logits, embeddings, IDS, **options), expected)


def test_no_call_has_the_temperature_of_the_one_before(op):
    logits, embeddings = torch.randn(1, 100) * 3, related_embeddings(100, 8)
    for temperature in (1, 2, 0.5, 2, 1):
        op.check(logits, embeddings, IDS, k=9, tau=0.3, temperature=temperature)


def test_it_may_be_set_between_calls(target):
    logits, weights = torch.randn(1, 100) * 3, torch.rand(100, 3)
    module = target.prepare_from_weights(weights, IDS, k=9)
    for module.temperature in (1, 2, 0.5, 2):
        expected = plain_vote(logits, weights, 9, module.temperature)
        assert_vote_is_close(module.vote(logits.to(target.device)), expected)


@pytest.mark.parametrize("temperature", [1e-30, 1e-3, 1e30])
@pytest.mark.parametrize("k", [3, None])
def test_nothing_overflows(op, temperature, k):
    logits = torch.tensor([[3e38, 3e38, -3e38, 0], [-3e38, -3e38, -INF, -3e38], [0, 0, 0, 3e38]])
    logits = torch.cat([logits, torch.tensor([[0, -1, -INF, 5.0]]) * temperature])
    probs = op(logits, torch.eye(4), [0, 1, 2], k=k, temperature=temperature)
    expected = [
        [0.5, 0.5, 0],
        [0.5, 0.5, 0],
        [1 / 3] * 3,
        [1 / (1 + 1 / math.e), 1 / (1 + math.e), 0],
    ]
    assert_close(probs, expected)


@pytest.mark.parametrize("temperature", [1e-30, 1e-3, 1e30])
def test_the_totals_overflow_only_where_their_value_does(target, temperature):
    logits = torch.full((3, 5003), -INF)
    logits[:, [7, 5000]] = torch.tensor([[3e38, 3e38], [-3e38, -3e38], [0, temperature]])
    module = target.prepare_from_weights(torch.ones(5003, 1), None, k=1, temperature=temperature)
    vote = module.vote(logits.to(target.device))
    assert_close(vote.log_total, [-math.log(2), -math.log(2), -math.log1p(1 / math.e)])
    expected = (logits.double() / temperature).logsumexp(-1).float()
    torch.testing.assert_close(vote.logsumexp.cpu(), expected)


@pytest.mark.parametrize("temperature", [0.1, 0.7, 4])
@pytest.mark.parametrize("k", [3, None])
def test_a_voters_reach_grows_with_it(op, temperature, k):
    embeddings = torch.tensor([[1.0, 0], [0, 1], [1, 0.1], [-1, -1]])
    logits = torch.tensor([[-2000.0, -1000, -gap, 0] for gap in (700, 700.01)], dtype=torch.float64)
    logits, options = (logits * temperature).float(), {"k": k, "temperature": temperature}
    assert_close(op(logits, embeddings, [0, 1], **options), [[1, 0], [0, 1]])
    expected = reference.semantic_softmax(logits.double(), embeddings, [0, 1], **options)
    assert_close(expected, [[1, 0], [0, 1]])


@pytest.mark.quick
def test_it_applies_where_nobody_votes(op):
    logits = 2 * torch.tensor([[0.1, 0.2, 0.3, 5, 5], [1, 0, 1, 5, 5]]).log()
    probs = op(logits, torch.eye(5), [[0, 1, 0], [2], [1]], k=2, temperature=2)
    assert_close(probs, [[3 / 8, 3 / 8, 2 / 8], [0.5, 0.5, 0]])


@pytest.mark.parametrize(("k", "n_labels"), [(50, 4), (50, 40), (None, 4)])
@pytest.mark.parametrize("temperature", [0.6, 3])
def test_vote_reports_the_scale_of_the_divided_logits(target, k, n_labels, temperature):
    logits = torch.cat([torch.randn(1, 5003) * 3, hard_rows(5003)[[0, 3, 8]]])
    weights = torch.rand(5003, n_labels) * (torch.rand(5003, 1) < 0.5)
    module = target.prepare_from_weights(weights, range(n_labels), k=k, temperature=temperature)
    vote = module.vote(logits.to(target.device))
    assert_vote_is_close(vote, plain_vote(logits, weights, k, temperature))


def test_threads_that_split_a_row_agree_on_its_logsumexp():
    logits, weights = torch.linspace(-90, 9, 140_000)[None], torch.rand(140_000, 2)
    module = sk.SemanticSoftmax.from_weights(weights, temperature=20, backend="cpu")
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(4)
        assert_vote_is_close(module.vote(logits), plain_vote(logits, weights, 50, 20))
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("n_labels", "dtype"),
    [(2, DTYPES[0]), (32, DTYPES[1]), (77, DTYPES[2]), (1024, DTYPES[0])],
    ids=str,
)
def test_a_dense_table_with_200_voters(target, n_labels, dtype):
    logits, weights = (torch.randn(2, 3001) * 4).to(dtype), torch.rand(3001, n_labels) ** 8
    module = target.prepare_from_weights(weights, None, k=200, temperature=2)
    vote, expected = module.vote(logits.to(target.device)), plain_vote(logits, weights, 200, 2)
    assert_vote_is_close(vote, expected)
    assert_close(
        vote.probs, reference.weighted_vote(logits.double(), weights, k=200, temperature=2)
    )
    # Among so many labels the absolute tolerance is a tenth of a probability.
    probs = module(logits.to(target.device))
    torch.testing.assert_close(probs.cpu().double(), expected[0], atol=0, rtol=1e-4)


@pytest.mark.large
def test_a_dense_table_over_a_real_vocabulary(target):
    batch, n_labels = (300, 1024) if target.device == "cuda" else (3, 40)
    logits = torch.randn(batch, 151_936, device=target.device) * 4
    weights = torch.rand(151_936, n_labels, device=target.device) ** 8
    vote = target.prepare_from_weights(weights, None, k=200, temperature=2).vote(logits)
    assert_vote_is_close(vote, plain_vote(logits, weights, 200, 2))


@pytest.mark.quick
@pytest.mark.parametrize(("k", "n_labels"), [(1, 3), (1, 40), (None, 3)])
def test_labels_without_tokens_share_evenly_where_nobody_votes(target, k, n_labels):
    weights = torch.zeros(3, n_labels)
    weights[0, 1] = 1
    logits = torch.tensor([[0, -INF, -INF], [-INF, 0, 9], [-INF] * 3, [0, NAN, 0], [0, INF, 0]])
    module = target.prepare_from_weights(weights, None, k=k, temperature=2)
    vote = module.vote(logits.to(target.device))
    even, broken = [1 / n_labels] * n_labels, [NAN] * n_labels
    expected = [weights[0].tolist(), even, even, broken, broken]
    assert_close(vote.probs, expected)
    assert_close(vote.log_total, [0, -INF, -INF, NAN, NAN])
    assert_close(reference.weighted_vote(logits, weights, k=k, temperature=2), expected)


@pytest.mark.parametrize("k", [1, 9, None])
def test_gradients(op, k):
    logits, embeddings = torch.randn(2, 100) * 3, related_embeddings(100, 8)
    embeddings[20], logits[0, 20] = 0, 20  # with k=1, nobody votes in this row
    ours = [x.to(op.target.device, copy=True).requires_grad_() for x in (logits, embeddings)]
    theirs = [x.double().requires_grad_() for x in (logits, embeddings)]
    probs = op.bind(ours[1], IDS, k=k, tau=0.3, temperature=2.5)(ours[0])
    assert_matches_reference(probs, *ours, IDS, k=k, tau=0.3, temperature=2.5)
    probs[:, 0].sum().backward()
    reference.semantic_softmax(theirs[0] / 2.5, theirs[1], IDS, k=k, tau=0.3)[:, 0].sum().backward()
    assert theirs[0].grad.abs().max() > 1e-3
    assert_close(ours[0].grad, theirs[0].grad)
    if op.form == "fused":
        assert_close(ours[1].grad, theirs[1].grad)


def test_gradients_of_a_vote_without_label_tokens(target):
    logits, weights = (torch.randn(2, 100) * 3).requires_grad_(), torch.rand(100, 3)
    module = target.prepare_from_weights(weights, None, k=9, temperature=2)
    grads = [
        torch.autograd.grad((probs[:, 0] + log_total + 2 * logsumexp).sum(), logits)[0]
        for probs, log_total, logsumexp in (
            module.vote(logits.to(target.device)),
            plain_vote(logits, weights, 9, 2),
        )
    ]
    assert_close(*grads)
    silent = target.prepare_from_weights(weights * 0, None, k=9, temperature=2)
    assert not torch.autograd.grad(silent(logits.to(target.device))[:, 0].sum(), logits)[0].any()

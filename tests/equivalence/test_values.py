"""What the operator computes: the contract's rows on top-K, voters, labels and accuracy."""

import math

import pytest
import torch

from semkernel import reference
from tests.equivalence.oracle import (
    DTYPES,
    assert_close,
    hard_rows,
    related_embeddings,
    rows_at_cosines,
)

INF = math.inf
LABELS = [3, 500, 77, 999]


def worked_case():
    """Labels are tokens 0 and 1, tau is 0.5 and k is 4, so token 4 has no vote.

    token   P     cosines     weights
    0       0.1   1    0      0.5  0
    1       0.2   0    1      0    0.5
    2       0.4   0.8  0.6    0.3  0.1
    3       0.25  -1   0      0    0
    4       0.05  0.6  0.8
    s = (0.05 + 0.12, 0.1 + 0.04)
    """
    embeddings = torch.tensor([[2.0, 0], [0, 5], [4, 3], [-1, 0], [3, 4]])
    logits = torch.tensor([0.1, 0.2, 0.4, 0.25, 0.05]).log() + 7
    return logits, embeddings, [17 / 31, 14 / 31]


def test_reference_matches_the_worked_case():
    logits, embeddings, expected = worked_case()
    assert_close(reference.semantic_softmax(logits, embeddings, [0, 1], k=4, tau=0.5), expected)
    assert_close(reference.constrained_softmax(logits, [0, 1]), [1 / 3, 2 / 3])
    assert_close(reference.constrained_softmax(logits, [[0, 2, 2], [1]]), [5 / 7, 2 / 7])


@pytest.mark.quick
def test_worked_case(op):
    logits, embeddings, expected = worked_case()
    assert_close(op(logits, embeddings, [0, 1], k=4, tau=0.5), expected)


@pytest.mark.parametrize("logits_dtype", DTYPES, ids=str)
@pytest.mark.parametrize("embeddings_dtype", DTYPES, ids=str)
def test_types_are_independent(op, logits_dtype, embeddings_dtype):
    logits = torch.randn(2, 1000).to(logits_dtype)
    op.check(logits, related_embeddings(1000, 72, embeddings_dtype), LABELS, tau=0.3)


@pytest.mark.quick
@pytest.mark.parametrize("k", [1, 2, 129, 999, 1000, 5000, None])
def test_every_k(op, k):
    op.check(torch.randn(2, 1000), related_embeddings(1000, 13), LABELS, k=k, tau=0.3)


@pytest.mark.quick
@pytest.mark.parametrize("n_labels", [1, 32, 33, 1024])
def test_label_counts(op, n_labels):
    ids = torch.randint(300, (n_labels,))
    op.check(torch.randn(1, 300), related_embeddings(300, 16), ids, k=9, tau=0.6)


def test_a_vocabulary_of_one(op):
    assert op(torch.zeros(2, 1), torch.ones(1, 1), [0]).tolist() == [[1.0], [1.0]]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("vocab", "k"), [(5003, 1), (5003, 50), (9001, 1024)])
def test_top_k_is_exact_on_hard_rows(target, dtype, vocab, k):
    logits = hard_rows(vocab).to(dtype)
    # Weights that undo the gaps give every token a like say, so one wrong token shows.
    weights = torch.rand(vocab, 3) ** 8 * torch.linspace(8, -8, vocab).exp()[:, None]
    probs = target.prepare_from_weights(weights, [0, 1, 2], k=k)(logits.to(target.device))
    assert_close(probs, reference.weighted_vote(logits.double(), weights.double(), [0, 1, 2], k=k))


def test_fused_form_on_hard_rows(op):
    op.check(hard_rows(1000).bfloat16(), related_embeddings(1000, 8), LABELS, k=7, tau=0.3)


@pytest.mark.quick
@pytest.mark.parametrize("tied", [(1.0, 1.0), (-0.0, 0.0), (0.0, -0.0)])
@pytest.mark.parametrize("tokens", [(4, 5), (4, 900)])
def test_lower_id_wins_a_tie(op, tied, tokens):
    logits = torch.full((1000,), -5.0)
    logits[list(tokens)] = torch.tensor(tied)
    assert_close(op(logits, torch.randn(1000, 64), tokens[::-1], k=1), [0, 1])


@pytest.mark.quick
def test_labels_of_several_tokens(op):
    ids = [[3, 4, 5], [7], [8, 8, 9], [9, 3]]
    logits = torch.randn(2, 200)
    logits[:, 3:10] += 3
    embeddings = related_embeddings(200, 24)
    probs = op.check(logits, embeddings, ids, k=20, tau=0.4)
    assert_close(op(logits, embeddings, [[3, 4, 5], 7, [8, 9], [9, 3]], k=20, tau=0.4), probs)


def test_own_token_has_cosine_exactly_one(op):
    logits = torch.tensor([0.0, 1.0, 2.0, 3.0, 0.0, 0.0])
    # k leaves out the third label, whose share tells a vote from the constrained fallback.
    probs = op(logits, torch.randn(6, 77), [1, 2, 0], k=3, tau=1 - 2**-24)
    assert_close(probs, [1 / (1 + math.e), math.e / (1 + math.e), 0])


@pytest.mark.parametrize(
    ("gap", "votes"),
    [(200, True), (700, True), (700.5, False), (INF, False), (torch.finfo().max, False)],
)
@pytest.mark.parametrize("k", [3, None])
def test_reach_of_a_voter(op, gap, votes, k):
    embeddings = torch.tensor([[1.0, 0], [0, 1], [1, 0.1], [-1, -1]])
    logits = torch.tensor([-2000.0, -1000, -gap, 0])
    assert_close(op(logits, embeddings, [0, 1], k=k), [1, 0] if votes else [0, 1])


def test_voters_far_below_the_top_keep_their_ratio(op):
    logits = torch.tensor([-650.0, -651.0, 0.0, -INF])
    assert_close(op(logits, torch.eye(4), [0, 1], k=3), torch.tensor([1.0, 0.0]).softmax(0))


@pytest.mark.parametrize("offset", [-3e38, -1e10, 1e10, 3e38])
def test_huge_logits(op, offset):
    op.check(torch.randn(1, 1000) * 2000 + offset, related_embeddings(1000, 8), LABELS, tau=0.3)


def test_embedding_norms_at_both_extremes(op):
    embeddings = torch.nn.functional.normalize(related_embeddings(1000, 72), dim=1)
    embeddings *= torch.tensor([1.01e-15, 1.0, 0.99e15])[torch.arange(1000) % 3, None]
    op.check(torch.randn(2, 1000), embeddings, LABELS, tau=0.3)


def test_zero_rows_have_no_vote(op):
    embeddings, logits = related_embeddings(1000, 8), torch.randn(2, 1000)
    embeddings[100:130], logits[:, 100:130] = 0, 9
    op.check(logits, embeddings, LABELS, tau=0.0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_cosines_just_above_tau_over_8192_dimensions(op, dtype):
    """Weights just over 1e-3 magnify an error in a cosine a thousandfold."""
    n_pairs, dim, tau = 12, 8192, 0.8
    basis = torch.linalg.qr(torch.rand(dim, 2 + 2 * n_pairs, dtype=torch.float64)).Q.T
    cosine, sine = rows_at_cosines([tau + 1.15e-3]).double()[1]
    neighbours = cosine * basis[:2].repeat(n_pairs, 1) + sine * basis[2:]
    embeddings = (torch.cat([basis[:2], neighbours]) * 50).to(dtype)
    logits = torch.full((n_pairs, len(embeddings)), -INF)
    logits[:, 2:] = torch.eye(n_pairs).repeat_interleave(2, 1).log()
    expected = reference.semantic_softmax(logits.double(), embeddings.double(), [0, 1], tau=tau)
    assert_close(op(logits, embeddings, [0, 1], k=2, tau=tau), expected)


@pytest.mark.quick
def test_nobody_votes_gives_the_constrained_softmax(op):
    logits = torch.tensor([[0.1, 0.2, 0.3, 5, 5], [1, 0, 1, 5, 5]]).log()
    probs = op(logits, torch.eye(5), [[0, 1, 0], [2], [1]], k=2)
    assert_close(probs, [[3 / 8, 3 / 8, 2 / 8], [0.5, 0.5, 0]])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("k", [5, None])
def test_rows_without_a_distribution_are_nan_and_harm_no_other(op, dtype, k):
    logits = torch.randn(7, 1001).to(dtype)
    logits[0, 1000], logits[1, 0], logits[2, 640] = math.nan, INF, math.nan
    logits.view(torch.int32 if dtype == torch.float32 else torch.int16)[2, 640] = -1  # a -NaN
    logits[3] = -INF
    logits[4, LABELS] = -INF
    probs = op.check(logits, torch.randn(1001, 64), LABELS, k=k)
    assert probs[:5].isnan().all()
    assert probs[5:].isfinite().all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("k", "n_labels"), [(50, 4), (50, 40), (None, 4)])
def test_vote_reports_its_scale(target, dtype, k, n_labels):
    vocab, ids = 5003, list(range(n_labels))
    logits = torch.cat([torch.randn(2, vocab) * 3, hard_rows(vocab)[[0, 3, 8]]]).to(dtype)
    weights = torch.rand(vocab, n_labels) * (torch.rand(vocab, 1) < 0.5)
    vote = target.prepare_from_weights(weights, ids, k=k).vote(logits.to(target.device))

    z = logits.double()
    top = z.argsort(descending=True, stable=True)[:, :k]
    s = (z.softmax(-1).gather(1, top)[..., None] * weights.double()[top]).sum(1)
    assert_close(vote.probs, s / s.sum(-1, keepdim=True))
    assert_close(vote.log_total, s.sum(-1).log())
    assert_close(vote.logsumexp, z.logsumexp(-1))


@pytest.mark.quick
def test_vote_without_voters_or_without_a_distribution(target):
    logits = torch.tensor([[0, 0, 9], [math.nan, 0, 0], [0, INF, 0], [-INF, -INF, -INF]])
    vote = target.prepare(torch.eye(3), [0, 1], k=1).vote(logits.to(target.device))
    assert_close(vote.log_total, [-INF, math.nan, math.nan, -INF])
    assert_close(vote.logsumexp, [math.log(2 + math.exp(9)), math.nan, math.nan, -INF])


def test_a_long_faint_tail_counts_in_the_logsumexp(target):
    logits = torch.full((1, 40_000), -17.5)
    logits[0, 0] = 0
    vote = target.prepare_from_weights(torch.ones(40_000, 1), [0]).vote(logits.to(target.device))
    assert_close(vote.logsumexp, logits.double().logsumexp(-1))


def test_weights_of_any_scale(target):
    weights = torch.tensor([[1e-38, 0], [0, 3e38], [0, 3e38], [0, 0]])
    logits = torch.tensor([[0.0, -176, -177, 5], [-INF, 0, 0, 0], [0, -INF, -INF, 0]])
    probs = target.prepare_from_weights(weights, [0, 1], k=4)(logits.to(target.device))
    assert_close(probs, reference.weighted_vote(logits.double(), weights.double(), [0, 1]))

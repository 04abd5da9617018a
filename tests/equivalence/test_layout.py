"""Shapes, strides and repeatability."""

import pytest
import torch

import semkernel as sk
from tests.equivalence.oracle import DTYPES, assert_close, hard_rows, related_embeddings

LABELS = [3, 500, 77]


@pytest.mark.parametrize("leading", [(), (2, 1, 2), (0,), (2, 0)], ids=str)
def test_leading_dimensions(op, leading):
    probs = op.check(torch.randn(*leading, 600), related_embeddings(600, 8), LABELS, tau=0.3)
    assert probs.shape == (*leading, 3)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("offset", [0, 1, 3])
def test_unaligned_rows_with_nan_on_either_side(op, dtype, offset):
    """Reading one element too far would bring in a NaN."""
    device = op.target.device
    logits = torch.full((3, 611), torch.nan, dtype=dtype, device=device)[:, offset : offset + 605]
    embeddings = torch.full((605, 24), torch.nan, dtype=dtype, device=device)
    embeddings = embeddings[:, offset : offset + 16]
    logits.copy_(torch.randn(3, 605))
    logits[:, [0, -1]] = 4
    embeddings.copy_(related_embeddings(605, 16))
    assert op.check(logits, embeddings, LABELS, k=8, tau=0.3).isfinite().all()


def test_alignment_may_change_between_calls(op):
    embeddings = related_embeddings(640, 8)
    storage = torch.randn(2, 656, device=op.target.device)
    for offset in (0, 1, 0, 4):
        op.check(storage[:, offset : offset + 640], embeddings, LABELS, k=8, tau=0.3)


def test_transposed_and_broadcast_inputs(op):
    embeddings = related_embeddings(600, 8).T.contiguous().T
    op.check(torch.randn(600, 2).T, embeddings, LABELS, tau=0.3)
    op.check(torch.randn(600, device=op.target.device).expand(2, 600), embeddings, LABELS, tau=0.3)


def test_last_position_is_read_in_place_and_left_unchanged(op, monkeypatch):
    device = op.target.device
    logits, embeddings = torch.randn(2, 3, 600).to(device), related_embeddings(600, 8).to(device)
    before = logits.clone(), embeddings.clone()
    seen = op.spy(monkeypatch)
    op.check(logits[:, -1, :], embeddings, LABELS, tau=0.3)
    assert [rows.data_ptr() for rows in seen] == [logits[:, -1, :].data_ptr()]
    assert torch.equal(logits, before[0])
    assert torch.equal(embeddings, before[1])


def test_row_offsets_past_two_to_the_31(op):
    # Untouched pages cost no memory.
    storage = torch.empty(2**31 + 1000, dtype=torch.bfloat16, device=op.target.device)
    logits = storage.as_strided((3, 600), (2**30 + 8, 1))
    logits.copy_(torch.randn(3, 600))
    embeddings = related_embeddings(600, 8)
    expected = op.check(logits.contiguous(), embeddings, LABELS, tau=0.3)
    assert_close(op(logits, embeddings, LABELS, tau=0.3), expected)


@pytest.mark.parametrize("k", [50, 300])
def test_same_call_same_bits_and_the_batch_changes_only_rounding(op, k):
    call = op.bind(related_embeddings(3000, 8), LABELS, k=k, tau=0.3)
    logits = torch.randn(5, 3000, device=op.target.device).bfloat16()
    probs = call(logits)
    assert torch.equal(call(logits), probs)
    torch.testing.assert_close(call(logits[3]), probs[3], atol=1e-6, rtol=0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("k", [1, 50, 40_000, None])
def test_a_row_shared_by_threads_has_the_same_top_k(dtype, k):
    vocab, before = 100_001, torch.get_num_threads()
    # Weights that undo the gaps give every token a like say, so one wrong token shows.
    weights = torch.rand(vocab, 3) ** 8 * torch.linspace(8, -8, vocab).exp()[:, None]
    prepared = sk.SemanticSoftmax.from_weights(weights, LABELS, k=k, backend="cpu")
    rows = torch.cat([hard_rows(vocab), torch.randn(3, vocab)]).to(dtype)
    rows[-1, 9], rows[-2, :70_000], rows[-3] = torch.nan, -torch.inf, -torch.inf
    try:
        torch.set_num_threads(3)
        probs = torch.stack([prepared(row) for row in rows])
    finally:
        torch.set_num_threads(before)
    assert_close(probs, sk.reference.weighted_vote(rows.double(), weights.double(), LABELS, k=k))


@pytest.mark.parametrize("batch", [1, 2, 7])
def test_thread_count_changes_only_rounding(batch):
    prepared = sk.SemanticSoftmax(related_embeddings(150_001, 8), LABELS, tau=0.3, backend="cpu")
    logits, before = torch.randn(batch, 150_001), torch.get_num_threads()
    try:
        votes = [torch.set_num_threads(n) or prepared.vote(logits) for n in (1, 2, 5)]
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(votes[1:], votes[:1] * 2, atol=1e-5, rtol=0)

"""The fused form on many rows, whose weights are computed once for each distinct token."""

import pytest
import torch

import semkernel as sk
from semkernel.backends import sharing
from tests.equivalence.oracle import assert_close, related_embeddings


@pytest.mark.parametrize("noise", [0, 0.1, 10], ids=["the same", "shared", "random"])
def test_rows_with_any_overlap(op, noise):
    logits = torch.randn(700) + noise * torch.randn(8, 700)
    logits[3, 5], logits[4, 9:] = torch.nan, -torch.inf
    ids = [[token, token + 300][: 1 + token % 2] for token in range(70)]
    op.check(logits, related_embeddings(700, 300), ids, k=60, tau=0.5)


def test_a_call_leaves_nothing_behind_for_the_next(op):
    call = op.bind(embeddings := related_embeddings(300, 8), [1, 2, 3], k=5, tau=0.3)
    for _ in range(3):
        logits = torch.randn(3, 300)
        expected = sk.reference.semantic_softmax(logits, embeddings, [1, 2, 3], k=5, tau=0.3)
        assert_close(call(logits.to(op.target.device)), expected)


def test_a_gpu_takes_rows_in_slices_when_their_table_might_not_fit(op, monkeypatch):
    monkeypatch.setattr(sharing, "MOST_SCRATCH_ELEMENTS", 300 + 3 * 5 * 35)  # three rows
    op.check(torch.randn(7, 300), related_embeddings(300, 8), [1, 2, 3], k=5, tau=0.3)


@pytest.mark.large
@pytest.mark.parametrize(
    ("batch", "k", "n_labels"),
    [(60, 50, 1000), (3, None, 1000), (600, 2000, 3)],
    ids=["tokens", "every token", "rows"],
)
def test_more_than_the_cpu_kernel_takes_in_one_slice(op, batch, k, n_labels):
    op.check(torch.randn(batch, 2500), related_embeddings(2500, 8), range(n_labels), k=k, tau=0.5)


@pytest.mark.parametrize("batch", [1, 40])
def test_threads_that_split_the_product_change_only_rounding(batch):
    logits, embeddings = torch.randn(batch, 500), related_embeddings(500, 5000)
    expected = sk.reference.semantic_softmax(
        logits.double(), embeddings.double(), range(37), tau=0.3
    )
    before = torch.get_num_threads()
    try:
        for n_threads in (1, 2, 3, 16):
            torch.set_num_threads(n_threads)
            probs = sk.semantic_softmax(logits, embeddings, range(37), tau=0.3, backend="cpu")
            torch.testing.assert_close(probs, expected.float(), atol=1e-6, rtol=0)
    finally:
        torch.set_num_threads(before)

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.equivalence.oracle import DTYPES, assert_close, hard_rows, related_embeddings


@settings(max_examples=15)
@given(
    seed=st.integers(0, 2**31),
    vocab=st.integers(2, 2500),
    dim=st.sampled_from([3, 40]),
    k=st.integers(1, 70),
    tau=st.sampled_from([0.0, 0.25, 0.5, 0.8, 0.95]),
    tokens_per_label=st.lists(st.integers(1, 2), min_size=1, max_size=35),
    dtype=st.sampled_from(DTYPES),
)
def test_matches_the_reference(op, seed, vocab, dim, k, tau, tokens_per_label, dtype):
    torch.manual_seed(seed)
    ids = [torch.randint(vocab, (n,)).tolist() for n in tokens_per_label]
    logits = torch.stack([torch.randn(vocab) * 3, hard_rows(vocab)[seed % 10]]).to(dtype)
    op.check(logits, related_embeddings(vocab, dim, dtype), ids, k=k, tau=tau)


@settings(max_examples=3)
@given(seed=st.integers(0, 2**31))
def test_shift_scale_and_label_order_do_not_matter(op, seed):
    torch.manual_seed(seed)
    logits, embeddings = (torch.randn(1, 400) * 64).round() / 64, related_embeddings(400, 16)
    probs = op(logits, embeddings, [1, 2, 3], k=16, tau=0.2)
    rescaled = embeddings * 2.0 ** torch.randint(-9, 9, (400, 1))
    assert_close(op(logits + 32, rescaled, [3, 2, 1], k=16, tau=0.2).flip(-1), probs)
    assert_close(probs.sum(-1), [1.0])

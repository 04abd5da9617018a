"""The contract's accuracy rule, and inputs on which a mistake shows."""

import math

import torch

from semkernel import reference

TOLERANCE = 1e-4
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def assert_close(actual, expected):
    torch.testing.assert_close(
        actual.double().cpu(),
        torch.as_tensor(expected, dtype=torch.float64).cpu(),
        atol=TOLERANCE,
        rtol=0,
        equal_nan=True,
    )


def assert_matches_reference(probs, logits, embeddings, ids, k=50, tau=0.8, temperature=1):
    assert (probs.dtype, probs.device) == (torch.float32, logits.device)
    # Dividing here keeps this check independent of the reference's own `temperature`.
    logits, embeddings = logits.detach().double() / temperature, embeddings.detach().double()
    expected = reference.semantic_softmax(logits, embeddings, ids, k=k, tau=tau)
    assert probs.shape == expected.shape
    agrees = torch.isclose(probs.double(), expected, atol=TOLERANCE, rtol=0, equal_nan=True)
    for index in map(tuple, (~agrees).nonzero().tolist()):
        row, label = logits[index[:-1]], index[-1]
        margins = reference.semantic_weights(embeddings, ids, tau=-1.0) - 1 - tau
        top = row.argsort(descending=True, stable=True)[:k]
        message = f"{probs[index]} at {index}, but the reference gives {expected[index]}"
        assert margins[top].abs().min() <= 1e-3, message
        # Next to tau, the answer may lie anywhere that moving the cosines by 1e-5 can take it.
        nudge = torch.full_like(margins[0], -1e-5)
        nudge[label] = 1e-5
        span = [
            reference.weighted_vote(row, (margins + sign * nudge).relu(), ids, k=k)[label]
            for sign in (-1, 0, 1)
        ]
        assert min(span) - TOLERANCE <= probs[index] <= max(span) + TOLERANCE, message


def related_embeddings(vocab, dim, dtype=torch.float32, device="cpu"):
    """Rows from a few clusters, so that cosines spread over 0 to 0.9 and most tokens vote."""
    centres = torch.randn(4, dim, device=device)
    mixture = torch.rand(vocab, 4, device=device) ** 4
    noise = torch.randn(vocab, dim, device=device)
    return torch.addmm(noise, mixture, centres, beta=0.2).to(dtype)


def rows_at_cosines(cosines):
    """Row 0 is the x axis, and each further row has the given cosine with it."""
    return torch.tensor([[c, math.sqrt(1 - c * c)] for c in [1.0, *cosines]])


def hard_rows(vocab):
    ramp = torch.linspace(-8, 8, vocab)
    mostly_masked = torch.randn(vocab).masked_fill(torch.rand(vocab) < 0.99, -math.inf)
    signed_zeros = torch.zeros(vocab).copysign(torch.randn(vocab))
    spikes = torch.zeros(vocab).index_fill(0, torch.randint(vocab, (7,)), 0.5)
    few_values = torch.randint(-2, 2, (vocab,)).float()
    tiny = torch.randn(vocab) * 1e-40
    rows = [ramp, ramp.flip(0), torch.ones(vocab), mostly_masked, signed_zeros, spikes, few_values]
    return torch.stack([*rows, tiny, torch.randn(vocab) - 300, torch.randn(vocab) * 400])

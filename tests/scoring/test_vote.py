"""What keeps the default vote from doing harm, on seeded random heads."""

import math
from types import SimpleNamespace

import pytest
import torch

from semkernel.scoring.recipe import Recipe
from semkernel.scoring.scorer import Scorer

VOCAB, OWN, PATH = 300, [[0, 1], [2], [], [3], [4]], 5


def problem(seed, form="prepared", tau=None):
    """In so few dimensions many tokens resemble several labels at once."""
    torch.manual_seed(seed)
    embeddings = torch.randn(VOCAB, 4) + 2
    embeddings[PATH] = embeddings[0]
    spellings = SimpleNamespace(own_tokens=OWN, paths={PATH: None}, names=list("abcde"))
    scorer = Scorer(spellings, embeddings, Recipe.resolve("auto", 50, tau), form)
    logits = 3 * torch.randn(16, VOCAB)
    logits[:, :PATH] += torch.linspace(-8, 12, 16)[:, None]  # from no label mass to nearly all
    return scorer, logits.log_softmax(-1)


@pytest.mark.parametrize("tau", [0, 0.2, 0.8])
@pytest.mark.parametrize("seed", range(3))
def test_a_tokens_probability_counts_once(seed, tau):
    scorer, _ = problem(seed, tau=tau)
    totals = scorer._neighbours.weights_of(torch.arange(VOCAB)).sum(1)
    assert totals.max() < 1 + 1e-5
    assert not totals[: PATH + 1].any()
    assert tau == 0.8 or (totals > 1 - 1e-5).any()  # shrunk no further than needed


@pytest.mark.parametrize("seed", range(5))
def test_neighbours_add_at_most_a_quarter_and_both_forms_agree(seed):
    (scorer, log_probs), (fused, _) = problem(seed), problem(seed, "fused")
    scores = scorer.first_token_scores(log_probs)
    torch.testing.assert_close(fused.first_token_scores(log_probs), scores, atol=1e-5, rtol=0)

    added = (scores - scorer.own.scores(log_probs).logsumexp(-1))[:, [0, 1, 3, 4]]
    assert 0 <= added.min() < 0.01
    assert added.max() == pytest.approx(math.log(1.25), abs=1e-5)
    for row, expected in zip(log_probs.exp(), scores.exp(), strict=True):
        tokens, weights = scorer.terms(row, row.topk(50).indices)
        torch.testing.assert_close(row[tokens] @ weights, expected, atol=0, rtol=1e-4)

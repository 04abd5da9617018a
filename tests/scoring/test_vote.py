"""What keeps the default vote from doing harm, on seeded random heads."""

import math
from types import SimpleNamespace

import pytest
import torch

from semkernel.scoring.evidence import Evidence
from semkernel.scoring.recipe import Recipe
from semkernel.scoring.scorer import Scorer
from semkernel.scoring.spellings import Spellings
from tests.generation import tiny

VOCAB, OWN, PATH = 300, [[0, 1], [2], [], [3], [4]], 5


def problem(seed, form="prepared", tau=None, recipe=None):
    """In so few dimensions many tokens resemble several labels at once."""
    torch.manual_seed(seed)
    embeddings = torch.randn(VOCAB, 4) + 2
    embeddings[PATH] = embeddings[0]
    spellings = SimpleNamespace(own_tokens=OWN, paths={PATH: None}, names=list("abcde"))
    scorer = Scorer(spellings, embeddings, recipe or Recipe.resolve("auto", 50, tau), form)
    logits = 3 * torch.randn(16, VOCAB)
    logits[:, :PATH] += torch.linspace(-8, 12, 16)[:, None]  # from no label mass to nearly all
    return scorer, logits.log_softmax(-1)


@pytest.mark.parametrize("tau", [0, 0.2, 0.8])
@pytest.mark.parametrize("seed", range(3))
def test_a_tokens_probability_counts_once(seed, tau):
    scorer, _ = problem(seed, tau=tau)
    totals = scorer.neighbours.weights_of(torch.arange(VOCAB)).sum(1)
    assert totals.max() < 1 + 1e-5
    assert not totals[: PATH + 1].any()
    assert tau == 0.8 or (totals > 1 - 1e-5).any()  # shrunk no further than needed


@pytest.mark.parametrize("seed", range(5))
def test_neighbours_add_at_most_a_quarter(seed):
    scorer, log_probs = problem(seed)
    reading = scorer.read(log_probs)
    added = scorer.first_token_scores(reading) - reading.own
    assert 0 <= added.min() < 0.01
    assert added.max() == pytest.approx(math.log(1.25), abs=1e-5)


@pytest.mark.parametrize("cap", [None, 0.25, 50])
@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize("tau", [None, 0.2, 0.8, 0.9999])
def test_both_forms_and_the_explanation_follow_one_rule(tau, centred, cap):
    recipe = Recipe(tau=tau, centred=centred, cap=cap)
    (prepared, log_probs), (fused, _) = (
        problem(0, f, recipe=recipe) for f in ("prepared", "fused")
    )
    scores, of_fused = (each.first_token_scores(each.read(log_probs)) for each in (prepared, fused))
    torch.testing.assert_close(of_fused.exp(), scores.exp(), atol=1e-5, rtol=1e-3)
    if recipe.counts_own_apart and not centred:  # there, own tokens leave the top K to others
        log_probs[:, PATH + 51 :], log_probs[:, PATH] = -math.inf, -math.inf
    for row in log_probs[:, None]:
        top = row[0].topk(50 if centred or cap is None else PATH + 51).indices
        tokens, weights = prepared.token_weights(row, top)
        expected = prepared.first_token_scores(prepared.read(row)).exp()
        found = (row[:, tokens].exp() @ weights)[:, [0, 1, 3, 4]]
        torch.testing.assert_close(found, expected, atol=0, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("method", ["auto", "semantic", "constrained"])
def test_raw_logits_score_as_their_log_probabilities_do(method, dtype):
    embeddings, spellings = torch.randn(VOCAB, 4) + 2, problem(0)[0].spellings
    scorer = Scorer(spellings, embeddings, Recipe.resolve(method, 50, None))
    logits, paths = (3 * torch.randn(5, VOCAB) - 40).to(dtype), torch.randn(5, 5) - 40
    logits[2, 99], logits[3, 99], logits[4] = math.nan, math.inf, -math.inf
    shift = logits.double().logsumexp(-1, keepdim=True)
    normalised = Evidence((logits - shift).float(), (paths - shift).float(), is_normalised=True)
    for found, expected in zip(
        scorer.score(Evidence(logits, paths)),
        (*scorer.score(normalised)[:2], shift[:, 0].float()),
        strict=True,
    ):
        torch.testing.assert_close(found[:2], expected[:2], atol=2e-5, rtol=0)
        assert found[2:].isnan().all()


def test_only_the_kernel_reads_whole_rows():
    scorer, logits = problem(0)
    with torch.profiler.profile(record_shapes=True) as profile:
        scorer.score(Evidence(logits, torch.zeros(len(logits), 5)))
    on_rows = {each.name for each in profile.events() if list(logits.shape) in each.input_shapes}
    assert "aten::gather" in on_rows
    assert on_rows <= {"aten::gather", "aten::to", "aten::slice", "aten::as_strided"}


@pytest.mark.parametrize("form", ["prepared", "fused"])
def test_on_raw_embeddings_own_tokens_count_once_and_neighbours_up_to_the_cap(form):
    torch.manual_seed(0)
    spellings = Spellings(tiny.tokenizer(), tiny.WORDS, 400)
    embeddings, logits = torch.randn(400, 4), 2 * torch.randn(6, 400)
    scorer = Scorer(spellings, embeddings, Recipe(tau=0.8, cap=4.0), form)
    scored = scorer.score(Evidence(logits, torch.full((6, 3), -torch.inf)))

    probs, units = logits.softmax(-1), embeddings / embeddings.norm(dim=1, keepdim=True)
    own = torch.stack([probs[:, ids].sum(1) for ids in spellings.own_tokens], 1)
    cosines = torch.stack([(units @ units[ids].T).amax(1) for ids in spellings.own_tokens], 1)
    probs[:, [*scorer.own.all, *spellings.paths]] = 0
    top = probs.topk(50)
    votes = (top.values[..., None] * (cosines[top.indices] - 0.8).relu() / 0.2).sum(1)
    assert 0 < (votes > 4 * own).sum() < votes.numel()
    torch.testing.assert_close(scored.scores.exp(), own + votes.minimum(4 * own))
    torch.testing.assert_close(scored.label_mass, own.sum(1))

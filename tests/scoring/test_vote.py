"""The rules for the vote, on seeded random heads."""

import math

import pytest
import torch

from semkernel.scoring.evidence import Evidence
from semkernel.scoring.label_texts import as_prose, texts_of
from semkernel.scoring.labels import LabelSet
from semkernel.scoring.recipe import Recipe
from semkernel.scoring.scorer import Scorer
from semkernel.scoring.spellings import Spellings
from semkernel.scoring.tempered import TemperedScorer
from semkernel.scoring.vote_table import Responses, vote_table
from tests.generation import tiny

VOCAB, LABELS = 400, [*tiny.WORDS, "card lost"]
AUTO, EARLIER = Recipe.resolve("auto"), Recipe(tau=0.2, centred=True, cap=0.25)
RECIPES = [AUTO, EARLIER, Recipe(), Recipe(tau=0.2), Recipe(tau=0.9999), Recipe(tau=None)]


def problem(recipe, seed=0, form="prepared"):
    """In so few dimensions many tokens resemble several labels at once."""
    torch.manual_seed(seed)
    embeddings, spellings = torch.randn(VOCAB, 4) + 2, Spellings(tiny.tokenizer(), LABELS, VOCAB)
    if recipe.is_tempered:
        said = [dict(enumerate(row.tolist())) for row in (4 * torch.randn(5, VOCAB)).softmax(1)]
        responses = Responses(said[:-1], said[-1], [])
        scorer = TemperedScorer(spellings, embeddings, recipe, responses, VOCAB, "auto")
    else:
        scorer = Scorer(spellings, embeddings, recipe, form)
    logits = 3 * torch.randn(16, VOCAB)
    logits[:, scorer.own.all] += torch.linspace(-8, 20, 16)[:, None]  # up to all of the mass
    log_probs = logits.log_softmax(-1)
    paths = torch.full((16, 4), -math.inf)
    paths[:, 3] = log_probs[:, list(spellings.paths)].amin(1)
    return scorer, Evidence(log_probs, paths, is_normalised=True)


@pytest.mark.parametrize("seed", range(5))
def test_a_label_keeps_its_probability_and_the_vote_shares_out_the_rest(seed):
    (auto, evidence), (constrained, _) = problem(AUTO, seed), problem(Recipe(tau=None), seed)
    probs, said = (each.score(evidence).scores.exp() for each in (auto, constrained))
    torch.testing.assert_close(probs.sum(1), torch.ones(16))
    assert (probs >= said).all()
    assert probs[0, 3] > 100 * said[0, 3]  # a label of several tokens has neighbours too
    torch.testing.assert_close(probs[-1], said[-1], atol=1e-3, rtol=0)
    assert not auto.vote.kernel.weights_of(auto.own.all).any()


@pytest.mark.parametrize("recipe", RECIPES, ids=repr)
def test_both_forms_and_the_explanation_follow_one_rule(recipe):
    (prepared, evidence), (fused, _) = (problem(recipe, form=f) for f in ("prepared", "fused"))
    scores, of_fused = (each.score(evidence).scores.exp() for each in (prepared, fused))
    torch.testing.assert_close(of_fused, scores, atol=1e-5, rtol=1e-3)
    for row, expected in enumerate(scores):
        voters = prepared.voters(Evidence(*(x[row, None] for x in evidence[:2]), True))
        found = (voters.amounts.sum(0) + voters.of_paths).float()
        torch.testing.assert_close(found, expected, atol=0, rtol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("method", ["auto", "semantic", "constrained"])
def test_raw_logits_score_as_their_log_probabilities_do(method, dtype):
    scorer, _ = problem(Recipe.resolve(method))
    logits, paths = (3 * torch.randn(5, VOCAB) - 40).to(dtype), torch.randn(5, 4) - 40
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


def test_only_the_kernel_reads_whole_rows_for_the_papers_rule():
    scorer, (logits, paths, _) = problem(Recipe())
    with torch.profiler.profile(record_shapes=True) as profile:
        scorer.score(Evidence(logits, paths))
    on_rows = {each.name for each in profile.events() if list(logits.shape) in each.input_shapes}
    assert "aten::gather" in on_rows
    assert on_rows <= {"aten::gather", "aten::to", "aten::slice", "aten::as_strided"}


def test_a_token_that_labels_share_counts_for_less():
    tokenizer, labels = tiny.tokenizer(), ["card lost", "card found", "joy"]
    spellings, none = Spellings(tokenizer, labels, VOCAB), Responses([{}] * 3, {}, [])
    table = vote_table(torch.eye(VOCAB), spellings, none, 0.2, other=2)
    [card, lost], [joy] = tokenizer.encode(" card lost"), tokenizer.encode(" joy")
    expected = torch.tensor([[1, 1, 0], [2, 0, 0], [0, 0, 0]]) / 3
    torch.testing.assert_close(table[[card, lost, joy]], expected)


@pytest.mark.parametrize(
    ("word", "prose"),
    [
        *((each, "order status") for each in ("ORDER_STATUS", "orderStatus", "order.status")),
        ("REFUND", "refund"),
        *((each, each) for each in ("USA", "Sci/Tech", "non-toxic", "3.5", "U.S.", "正面", "_")),
    ],
)
def test_a_name_in_code_is_read_as_prose(word, prose):
    assert as_prose(word) == prose


@pytest.mark.parametrize(
    ("labels", "descriptions", "expected"),
    [
        (
            {"a_b": ["joy", "glee"], "c": "fear"},
            {"c": "Dread"},
            [["joy", "glee"], ["fear", "Dread"]],
        ),
        ({"joy": "A", "fear": "B"}, {}, [["joy"], ["fear"]]),
        ([1, 2], {"1": "Bad", "2": "Good"}, [["Bad"], ["Good"]]),
        ([1, 2], {"1": "Bad"}, [[], []]),
        (["yes", "no"], {}, [[], []]),
    ],
)
def test_codes_are_no_texts(labels, descriptions, expected):
    assert texts_of(LabelSet(labels), descriptions) == expected

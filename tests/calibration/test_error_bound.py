import dataclasses
import itertools
import json

import numpy as np
import pytest
from mapie.risk_control.fwer_control import control_fwer
from mapie.risk_control.methods import compute_hoeffding_bentkus_p_value
from scipy.special import expit

from benchmarks.error_bound.simulation import (
    MAX_ERROR,
    POPULATIONS,
    Population,
    learn_then_test,
    naive,
    simulate,
)
from benchmarks.fits import repeats
from semkernel import InputError, Predictions
from semkernel._utils import splits
from semkernel.calibration import ErrorBound, bound_error, family_wise, selection
from semkernel.calibration.probe import Regression
from semkernel.classifier import fitting
from semkernel.classifier.fitting import Rows
from tests.test_metrics import sample

HARDEST = ["just above the bound", "just above, in six ties", "crossing it slowly", "in waves"]


@pytest.mark.parametrize("name", POPULATIONS)
def test_the_bound_is_broken_no_more_often_than_claimed(name):
    assert simulate(POPULATIONS[name], learn_then_test, 400, 600).broken <= 0.1


@pytest.mark.parametrize("name", HARDEST)
def test_a_naive_threshold_fails_that_check(name):
    assert simulate(POPULATIONS[name], naive, 400, 200).broken > 0.25


@pytest.mark.parametrize("name", ["calibrated", "half at exactly 1"])
def test_a_few_hundred_rows_answer_most_of_what_could_be(name):
    assert simulate(POPULATIONS[name], learn_then_test, 600, 100).coverage > 0.55


def test_mistakes_among_the_surest_rows_do_not_end_the_search():
    bound = bound_error(np.linspace(1, 0.5, 400), np.arange(400) >= 5, 0.05)
    assert (bound.min_confidence, bound.coverage) == (0, 1)


def test_the_chance_to_pass_is_that_of_every_walk_counted():
    wrong = np.array(list(itertools.product([0, 1], repeat=14))).cumsum(1)
    boundary = family_wise.boundary(14, 0.45, 0.2)
    passed = boundary.passes(wrong, np.arange(1, 15) - wrong).any(1)
    chance = (0.45 ** wrong[:, -1] * 0.55 ** (14 - wrong[:, -1]))[passed].sum()
    assert len(boundary.wrong) > 2
    assert family_wise.chance_to_pass(boundary, 0.45) == pytest.approx(chance)


@pytest.mark.parametrize(("n_rows", "max_error"), [(500, 0.05), (300, 0.3), (20_000, 0.1)])
def test_nearly_all_of_the_risk_is_spent(n_rows, max_error):
    boundary = family_wise.boundary(n_rows, max_error, 0.1)
    assert 0.09 < family_wise.chance_to_pass(boundary, max_error) <= 0.1


@pytest.mark.parametrize("seed", range(5))
def test_mapie_keeps_the_same_threshold_at_the_same_level(seed):
    confidence, correct = POPULATIONS["calibrated"].draw(512, np.random.default_rng(seed))
    confidence = confidence.round(2)
    answered = confidence >= np.unique(confidence)[:, None]
    counts, wrong = answered.sum(1), (answered & ~correct).sum(1)
    # MAPIE rounds risk * count up, so a risk that is a hair too high would count one more mistake.
    risks = wrong / counts * (1 - 1e-12)
    p_values = compute_hoeffding_bentkus_p_value(risks, counts, 0.05, binary=True)[:, 0]
    boundary = family_wise.boundary(512, 0.05, 1 - 0.9)
    kept = np.flatnonzero(p_values <= boundary.level)
    assert np.flatnonzero(boundary.passes(wrong, counts - wrong)).tolist() == kept.tolist()
    coverage = bound_error(confidence, correct, 0.05).coverage
    assert coverage == counts[kept].max() / 512
    assert coverage >= counts[control_fwer(p_values, 0.1)].max(initial=0) / 512  # Holm's


@pytest.mark.parametrize("tie", [0.8, 1.0])
def test_a_threshold_never_splits_a_mass_of_ties(tie):
    """Here jitter happens to sort the tied rows, right ones first."""
    confidence = np.append(tie - np.linspace(0, 2e-6, 300), np.full(100, 0.6))
    assert bound_error(confidence, np.arange(400) < 200, 0.05).min_confidence is None
    bound = bound_error(confidence, np.arange(400) < 300, 0.05)
    assert bound.min_confidence == pytest.approx((tie + 0.6) / 2, abs=1e-5)


def test_dense_confidences_are_not_taken_for_ties():
    bound = bound_error(np.linspace(1, 0.9, 50_000), np.arange(50_000) < 40_000, 0.001)
    assert bound.coverage == pytest.approx(0.8, abs=0.001)


@pytest.mark.parametrize("asked", [(0.05, 0.9), (0.01, 0.95), (0.2, 0.99), (0.1, 0.5)])
def test_the_fewest_rows_are_just_enough(asked):
    n = int(np.ceil(np.log(1 - asked[1]) / np.log(1 - asked[0])))
    assert bound_error(np.ones(n), np.ones(n), *asked).min_confidence == 0
    short = bound_error(np.ones(n - 1), np.ones(n - 1), *asked)
    assert short.min_confidence is None
    assert short.answers_needed >= n


@pytest.mark.parametrize(
    ("error", "n_rows"), [((0.01, 0.01), 40), ((0.03, 0.03), 150), ((0, 0.2), 150)]
)
def test_the_answers_needed_give_about_an_even_chance(error, n_rows):
    population = Population(np.linspace(1, 0.5, 1000), np.linspace(*error, 1000))
    rng = np.random.default_rng(0)
    bounds = [bound_error(*population.draw(n_rows, rng), MAX_ERROR) for _ in range(100)]
    needed = [bound.answers_needed or np.inf for bound in bounds if bound.min_confidence is None]
    assert 0.4 < simulate(population, learn_then_test, int(np.median(needed)), 200).reached < 0.85


def test_what_is_said():
    confidence, rows = np.repeat([0.9, 0.6], 100), np.arange(200)
    assert str(bound_error(confidence, (rows > 0) & (rows < 160), 0.07, 0.95)) == (
        "With 95% confidence, at most 7% of the answered rows are wrong. A min_confidence of 0.75 "
        "answers 50.0% of 200 held-out rows, and 1.0% of those are wrong."
    )
    assert str(bound_error(confidence, rows % 30 > 0, 0.05)) == (
        "An error of at most 5%, with 90% confidence, is out of reach on 200 held-out rows, which "
        "would support 10%. It would take about 970 answers in all."
    )
    hopeless = bound_error(confidence, rows % 2, 0.05)
    assert (hopeless.answers_needed, hopeless.reachable_error) == (None, None)
    assert "Even the most confident are wrong too often" in str(hopeless)


@pytest.mark.parametrize("max_error", [np.float32(0.25), 0.01])
def test_it_survives_json(max_error):
    bound = bound_error(*POPULATIONS["calibrated"].draw(200, np.random.default_rng(0)), max_error)
    assert ErrorBound(**json.loads(json.dumps(dataclasses.asdict(bound)))) == bound


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([0.9], [True], 5), InputError, "max_error must lie"),
        (([0.9], [True], 0), InputError, "max_error must lie"),
        (([0.9], [True], np.nan), InputError, "max_error must lie"),
        (([0.9], [True], "5%"), TypeError, "max_error must be a number"),
        (([0.9], [True], 0.05, 0.05), InputError, "confidence_level must lie"),
        (([0.9], [True], 0.05, 1), InputError, "confidence_level must lie"),
        (([0.9, np.nan], [True, True], 0.05), InputError, "row 1 has nan"),
        (([0.9, 0.8], [1, 2], 0.05), InputError, "True or False, but row 1 has 2"),
        (([[0.9, 0.1]], [True], 0.05), InputError, "shape"),
        (([], [], 0.05), InputError, "shape"),
        (([0.9], ["yes"], 0.05), TypeError, "correct must be"),
    ],
)
def test_mistakes_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        bound_error(*arguments)


def names(n):
    return [str(i) for i in range(n)]


def task(n):
    probs, y = sample(0, n, n_classes=2)
    return Rows(probs[None] ** 3 / (probs**3).sum(1, keepdims=True), y, names(n))


def bounded(rows, max_error):
    fit, _ = fitting.with_error_bound(rows, max_error, 0.9)
    return fit, fit.correction.error_bound


def described(fit):
    chains = [[each.to_dict() for each in chain] for chain in fit.correction.chains]
    return fit.variant, chains, fit.correction.trust


def test_the_fit_that_is_kept_never_saw_the_rows_that_tested_it():
    fit, bound = bounded(rows := task(400), 0.2)
    held = splits.halves(rows.y, rows.groups).held
    confidence, correct = fitting.grade(fit.probs(rows.take(held)), rows.y[held])
    answered = confidence >= bound.min_confidence
    assert fit.correction
    assert bound.n_held_out == len(held)
    assert bound.coverage == answered.mean()
    assert bound.observed_error == (correct[answered] == 0).mean()
    rows.y[held] = rows.variants[0, held].argmax(1)
    again, other = bounded(rows, 0.2)
    assert described(again) == described(fit)
    assert other.coverage > bound.coverage


@pytest.mark.parametrize("n_copies", [2, 6])
def test_a_probe_that_learns_its_rows_by_heart_cannot_fool_it(monkeypatch, n_copies):
    def by_heart(variants, y, groups, hidden, step):
        return selection.Choice(0, [], Regression(variants[0], hidden).probe(y, {0.01: 1.0}))

    monkeypatch.setattr(selection, "choose", by_heart)
    rng = np.random.default_rng(0)
    rows = Rows(
        np.full((1, 200, 2), 0.5), rng.integers(2, size=200), names(200), rng.random((200, 400))
    )
    fit, bound = bounded(rows.take(np.tile(np.arange(200), n_copies)), 0.2)
    assert bound_error(*fitting.grade(fit.probs(rows), rows.y), 0.2).coverage == 1
    assert bound.min_confidence is None


@pytest.mark.parametrize(
    ("name", "least_reached"),
    [("30% are ten stock messages, with split answers", 0), ("each text three times", 0.2)],
)
def test_it_holds_for_later_rows_where_texts_repeat(name, least_reached):
    reached, broken, _ = repeats.outcomes(repeats.SCENARIOS[name], 1000, 6)
    assert broken == 0
    assert reached >= least_reached


def test_the_halves_ignore_the_order_and_the_answers():
    rng = np.random.default_rng(0)
    texts, y = np.array(names(40))[rng.integers(40, size=200)], rng.integers(3, size=200)
    order, halves = rng.permutation(200), splits.halves(y, texts)
    for part, shuffled in zip(halves, splits.halves(y[order], texts[order]), strict=True):
        assert texts[part].tolist() == texts[order][shuffled].tolist()
        assert y[part].tolist() == y[order][shuffled].tolist()
    fit, held, new = halves
    assert texts[splits.halves(0 * y, texts).held].tolist() == texts[held].tolist()
    assert (len(held), set(held) & set(fit)) == (100, set())
    assert sorted(texts[new]) == sorted(set(texts) - set(texts[fit]))
    assert len(new) == len(set(texts)) // 2


def test_out_of_reach_it_is_the_ordinary_fit_and_counts_both_parts():
    fewest = 90  # 0.95 ** 45 < 0.1
    y = np.arange(fewest) % 2
    rows = Rows((0.1 + 0.8 * np.eye(2)[y])[None], y, names(fewest))
    assert bounded(rows, 0.05)[1].coverage == 1
    fit, bound = bounded(rows := rows.take(np.arange(1, fewest)), 0.05)
    assert described(fit) == described(fitting.with_answers(rows))
    assert bound.min_confidence is None
    held_out = bound_error(*np.ones((2, bound.n_held_out)), 0.05).answers_needed
    assert bound.answers_needed == pytest.approx(2 * held_out, rel=0.1)


def test_a_class_may_be_missing_from_the_rows_that_fit():
    rows = task(10)._replace(y=np.zeros(10, int), hidden=np.random.default_rng(0).random((10, 8)))
    rows.y[splits.halves(rows.y, rows.groups).held[0]] = 1
    assert bounded(rows, 0.05)[1].min_confidence is None


def test_with_several_labels_a_row_is_wrong_if_any_is():
    rng = np.random.default_rng(0)
    probs = expit(4 * rng.normal(size=(300, 2)))
    rows = Rows(probs[None], (rng.random(probs.shape) < probs).astype(int), names(300))
    fit, bound = bounded(rows, 0.2)
    held = rows.take(splits.halves(rows.y, rows.groups).held)
    no = np.zeros(len(held.y), bool)
    result = Predictions([0, 1], fit.probs(held), 1 + no, no, no, True, bound.min_confidence)
    pairs = zip(result.prediction, held.y, strict=True)
    wrong = [said != list(np.flatnonzero(row)) for said, row in pairs if said is not None]
    assert 0 < bound.coverage == len(wrong) / len(held.y) < 1
    assert 0 < bound.observed_error == np.mean(wrong)

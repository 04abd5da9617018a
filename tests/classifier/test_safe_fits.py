"""A fit does no harm on few rows or uneven classes, and refuses answers that are mixed up."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

import semkernel as sk
from semkernel.classifier import agreement, fitting, shares
from semkernel.classifier.fitting import Rows
from semkernel.scoring.labels import LabelSet
from tests.classifier.test_classifier import make
from tests.conftest import T5
from tests.test_sklearn import WORDS, X, Y

LABELS = ["positive", "negative"]


def simulated(seed, n, mix=(0.5, 0.5), gap=2.5, bias=0.0):
    """A model that is calibrated for even classes but for its bias, and its states."""
    rng = np.random.default_rng(seed)
    y = rng.choice(len(mix), n, p=mix)
    seen = rng.normal(gap / 2**0.5 * np.eye(len(mix))[y])
    probs = softmax(gap / 2**0.5 * seen + bias, 1)
    hidden = rng.normal(np.hstack([np.tile(seen, 8), np.zeros((n, 16))]))
    return Rows(probs[None], y, [f"{seed} {row}" for row in range(n)], hidden)


def change(metric, probs, rows):
    return metric(probs, rows.y) - metric(rows.variants[0], rows.y)


@pytest.mark.parametrize("n", [10, 30])
@pytest.mark.parametrize("gap", [1.5, 5])
def test_few_answers_do_not_harm_a_model_that_is_right(n, gap):
    fresh = simulated(99, 2000, gap=gap)
    fits = [fitting.with_answers(simulated(seed, n, gap=gap)) for seed in range(6)]
    assert np.mean([change(sk.metrics.nll, fit.probs(fresh), fresh) for fit in fits]) < 0.005


def test_few_easy_rows_mend_a_bias_and_earn_no_certainty():
    rows = simulated(0, 30, gap=8)
    rows = rows._replace(variants=softmax(np.log(rows.variants) / 100 + np.array([1, 0]), -1))
    right = fitting.with_answers(rows).probs(rows)[np.arange(30), rows.y]
    assert 0.8 < right.min() < right.max() < 0.995


def test_copies_add_no_trust():
    rows = simulated(1, 12, bias=np.array([1.5, 0]))
    assert not fitting.with_answers(rows).correction
    assert not fitting.with_answers(rows.take(np.arange(12).repeat(9))).correction


def test_the_reported_accuracy_is_of_rows_that_the_fit_did_not_see():
    rng = np.random.default_rng(0)
    rows = simulated(0, 60, gap=0)._replace(hidden=rng.normal(size=(60, 200)))
    rows = rows.take(np.arange(60).repeat(3))
    held = fitting.held_out(rows)
    assert sorted(held.rows) == list(range(180))
    assert fitting.grade(held.probs, rows.y[held.rows]).correct.mean() < 0.65


@pytest.mark.parametrize(
    "mix", [(0.5, 0.5), (0.7, 0.3), (0.95, 0.05), (0.05, 0.9, 0.05), (0.5, 0.45, 0.05)], ids=str
)
@pytest.mark.parametrize("n", [12, 200])
def test_texts_alone_assume_no_mix(mix, n):
    rows, fresh = simulated(0, n, mix), simulated(1, 4000, mix)
    correction = shares.without_shares(rows.variants[0], rows.hidden)
    probs = correction.apply(fresh.variants[0], False, fresh.hidden)
    assert change(sk.metrics.brier, probs, fresh) < 0.02


def test_texts_alone_lift_a_label_that_the_model_is_loath_to_say():
    rows, fresh = (simulated(i, 500, [0.25] * 4, 2, np.array([0, 0, 0, -3])) for i in range(2))
    probs = shares.without_shares(rows.variants[0], None).apply(fresh.variants[0], False)
    assert change(sk.metrics.brier, probs, fresh) < -0.03


def test_texts_alone_let_the_states_steady_noisy_scores():
    def noisy(seed):
        rows = simulated(seed, 400, gap=3)
        noise = np.random.default_rng(seed).normal(size=(400, 2))
        return rows._replace(variants=softmax(np.log(rows.variants) / 3 + 0.5 * noise, -1))

    rows, fresh = noisy(0), noisy(1)
    probs = shares.without_shares(rows.variants[0], rows.hidden).apply(
        fresh.variants[0], False, fresh.hidden
    )
    assert change(sk.metrics.brier, probs, fresh) < -0.005
    assert shares.without_shares(rows.variants[0], fresh.hidden).probe is None


def test_shares_for_some_labels():
    labels, probs = LabelSet(["a", "b", "c"]), np.tile([0.2, 0.6, 0.2], (9, 1))
    known = shares.checked_shares({"c": 0.6}, labels, False)
    [[prior]] = shares.with_shares(probs, known, False, True).chains
    np.testing.assert_allclose(prior.class_shares, [0.1, 0.3, 0.6])
    several = shares.with_shares(
        probs, shares.checked_shares({"c": 0.6}, labels, True), True, False
    )
    np.testing.assert_allclose(several.apply(probs, True)[0], [0.2, 0.6, 0.6])
    for wrong, message in ({"a": 0.5, "b": 0.5}, "less than 1"), ("uneven", "'even' or"):
        with pytest.raises(ValueError, match=message):
            shares.checked_shares(wrong, labels, False)


def check(rows, y, names="abcd"):
    probs = rows.variants[0]
    agreement.check(probs, y, np.arange(len(y)), list(names))
    agreement.check_related(probs, probs, y)


@pytest.mark.parametrize(
    ("mixed_up", "names", "message"),
    [
        (lambda y: np.array([1, 0, 2, 3])[y], "bacd", "along the sorted labels"),
        (lambda y: (y + 1) % 4, "abcd", "if 'b' is 'a', 'c' is 'b'"),
        (lambda y: np.array([1, 0, 2, 3])[y], "abcd", "'a' and 'b'|'b' is 'a'"),
        (lambda y: np.roll(y, 1), "abcd", "the answer 1 row after it"),
        (lambda y: np.append(np.delete(y, 40), 0), "abcd", "the answer 1 row before it"),
        (lambda y: y[::-1], "abcd", "in the reverse order"),
        (np.sort, "abcd", "shuffled or sorted apart"),
    ],
)
def test_answers_that_are_mixed_up_are_refused_with_the_cause(mixed_up, names, message):
    rows = simulated(0, 80, [0.25] * 4, gap=5)
    check(rows, rows.y, names)
    with pytest.raises(sk.InputError, match=message):
        check(rows, mixed_up(rows.y), names)


@pytest.mark.parametrize("gap", [0.01, 0.5, 2])
def test_a_weak_or_biased_model_passes(gap):
    for seed in range(20):
        rows = simulated(seed, 40, (0.1, 0.8, 0.1), gap, np.array([3, 0, 0]))
        check(rows, rows.y, "cab")


@pytest.mark.parametrize("sizes", [(6, 4), (8, 2), (12, 1)], ids=str)
def test_a_few_inverted_answers_are_refused(sizes):
    y = np.repeat([0, 1], sizes)
    with pytest.raises(sk.InputError, match="opposite of the answers"):
        agreement.check(0.1 + 0.8 * np.eye(2)[1 - y], y, np.arange(len(y)), ["a", "b"])


@pytest.mark.filterwarnings("ignore:the answers agree")
def test_an_overconfident_model_passes_where_a_class_is_rare():
    for seed in range(20):
        rows = simulated(seed, 50, (0.9, 0.1), gap=1.2)
        check(rows._replace(variants=softmax(6 * np.log(rows.variants), -1)), rows.y, "ab")


def test_one_of_several_labels_may_be_the_wrong_way_round():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=(40, 3))
    probs = 0.2 + 0.5 * (y ^ [0, 0, 1]) + 0.1 * rng.random(y.shape)
    with pytest.raises(sk.InputError, match="opposite of the answers about 'c'"):
        agreement.check(probs, y, np.arange(40), list("abc"))


@pytest.mark.hub
def test_with_a_real_model():
    classifier, texts = make(T5, LABELS), pd.Series(X)
    encoded = np.unique(Y, return_inverse=True)[1]
    with pytest.raises(sk.InputError, match="sorted labels"):
        classifier.fit(X, encoded)
    with pytest.raises(sk.InputError, match=r"answers\.loc\[texts\.index\]"):
        classifier.fit(texts.sample(frac=1, random_state=0), pd.Series(Y), progress=pytest.fail)
    assert classifier.fit_report is None
    assert classifier.fit(X, encoded, check=False).predict(X[:1]).tolist() == ["negative"]

    glad = [f"Part {n} is {WORDS[2 * (n % 5)]}." for n in range(38)]
    before = (classifier := make(T5, LABELS)).predict(glad).tolist()
    assert before.count("positive") > 30
    assert classifier.fit([*glad, X[1], X[3]]).predict(glad).tolist() == before


@pytest.mark.hub
def test_the_report_and_the_rows_that_are_cut_or_left_out():
    classifier, done = make(T5, [*LABELS, "neutral"], max_length=60, answer_start="Label:"), []
    with pytest.warns(sk.SemkernelWarning) as caught:
        classifier.fit([*X, "good " * 99, "好"], [*Y, Y[0], Y[0]], fitting_progress=done.append)
    assert ["were cut" in str(caught[0].message), "left out" in str(caught[1].message)] == [1, 1]
    report = classifier.fit_report
    assert report.counts == {"positive": 11, "negative": 10, "neutral": 0}
    assert (report.without_example, report.n_held_out) == (["neutral"], 21)
    assert report.held_out_accuracy > 0.9
    assert sum(done) == pytest.approx(1)

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, logit, softmax
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV

from semkernel import calibration as c
from semkernel import metrics
from semkernel._utils import splits
from semkernel.calibration import selection
from semkernel.classifier.fitting import Rows
from semkernel.evaluation.methods import cross_fitted
from tests.test_metrics import sample

SUPERVISED = [
    c.Temperature(),
    c.Dirichlet(),
    c.Platt(),
    c.Histogram(),
    c.Isotonic(),
    c.PlattBinning(),
    c.PlattBinning(top_label=True),
]
EVERY = [*SUPERVISED, c.PriorCorrection(), c.PriorCorrection(rescale=True)]


@pytest.mark.parametrize("calibrator", SUPERVISED, ids=repr)
@pytest.mark.parametrize("n_classes", [2, 4])
def test_overconfidence_is_mended_on_new_rows(calibrator, n_classes):
    calibrator.fit(*sample(0, 3000, n_classes, sharpen=4))
    probs, y = sample(1, 3000, n_classes, sharpen=4)
    assert metrics.ece(calibrator.transform(probs), y) < 0.04 < 0.12 < metrics.ece(probs, y)


@pytest.mark.parametrize("calibrator", EVERY, ids=repr)
@settings(max_examples=15)
@given(seed=st.integers(0, 999), n=st.integers(1, 30), sharpen=st.sampled_from([0, 1, 1e4]))
def test_rows_are_finite_and_sum_to_one_whatever_the_fit_saw(calibrator, seed, n, sharpen):
    probs, y = sample(seed, n, 3, sharpen)
    calibrator.fit(probs, y.clip(max=seed % 2))  # one class, or two, never occurs
    new = np.vstack([np.eye(3), sample(seed + 1, 5, 3)[0]])
    result = calibrator.transform(new)
    assert (result >= 0).all()
    np.testing.assert_allclose(result.sum(1), 1)
    saved = json.dumps(calibrator.to_dict(), allow_nan=False)
    np.testing.assert_array_equal(c.Calibrator.from_dict(json.loads(saved)).transform(new), result)


@pytest.mark.parametrize("kind", [c.Platt, c.PlattBinning, c.Histogram, c.Isotonic])
def test_calibrating_the_top_label_never_changes_it(kind):
    probs, unrelated = sample(0, sharpen=3)[0], sample(1)[1]
    result = kind(top_label=True).fit(probs, unrelated).transform(probs)
    np.testing.assert_array_equal(result.argmax(1), probs.argmax(1))


@pytest.mark.parametrize(
    "calibrator", [*EVERY, c.PriorCorrection(class_shares=np.array([5, 3, 1, 1]))], ids=repr
)
def test_a_clone_has_the_options_but_not_the_fit(calibrator):
    probs, y = sample(0)
    twin = clone(calibrator.fit(probs, y))
    with pytest.raises(ValueError, match="not fitted"):
        twin.transform(probs)
    assert json.dumps(twin.fit(probs, y).to_dict()) == json.dumps(calibrator.to_dict())


def test_a_subclass_need_not_keep_its_arguments_to_be_fitted():
    class Coarse(c.Histogram):
        def __init__(self, halves=1):
            super().__init__(bins=2 * halves)

    probs, y = sample(0)
    expected = c.Histogram(bins=2).fit(probs, y).transform(probs)
    np.testing.assert_array_equal(Coarse().fit(probs, y).transform(probs), expected)


def test_a_grid_search_sets_the_options():
    def score(calibrator, probs, y):
        return -metrics.brier(calibrator.transform(probs), y)

    search = GridSearchCV(c.Histogram(), {"bins": [1, 8]}, scoring=score, error_score="raise")
    assert repr(search.fit(*sample(0, 2000)).best_estimator_) == "Histogram(bins=8)"


def test_temperature_recovers_the_scale():
    assert c.Temperature().fit(*sample(0, 20_000, sharpen=3)).temperature_ == pytest.approx(3, 0.02)


def test_platt_binning_gives_the_sigmoids_mean_and_histogram_the_observed_share():
    rng = np.random.default_rng(0)
    p = np.sort(rng.uniform(0.02, 0.98, 20_000))
    y = rng.random(len(p)) < expit(0.5 * logit(p) + 0.3)
    binning = c.PlattBinning(bins=4).fit(p, y)
    slope, intercept = (binning.curves_[1][name] for name in ("slope", "intercept"))
    assert (slope, intercept) == pytest.approx((0.5, 0.3), abs=0.03)
    for fitted, heights in [
        (binning, expit(slope * logit(p) + intercept)),
        (c.Histogram(bins=4).fit(p, y), y),
    ]:
        expected = heights.reshape(4, -1).mean(1).repeat(5000)
        np.testing.assert_allclose(fitted.transform(p), expected, atol=1e-5)


def test_prior_correction_by_hand():
    probs = [[0.9, 0.1], [0.7, 0.3]]
    even = c.PriorCorrection().fit(probs).transform([[0.8, 0.2], [0.9, 0.1]])
    np.testing.assert_allclose(even, [[0.5, 0.5], [9 / 13, 4 / 13]])
    known = c.PriorCorrection(class_shares=[95, 5], rescale=True).fit(probs)
    np.testing.assert_allclose(known.transform([[0.8, 0.2]]), [[0.95, 0.05]])
    softened = c.PriorCorrection(temperature=2).fit(probs).transform([[0.9, 0.1]])
    np.testing.assert_allclose(softened, [[0.6, 0.4]])
    with pytest.raises(ValueError, match="temperature must be positive"):
        c.PriorCorrection(temperature=0)


def test_selection_finds_the_informative_variant_and_mends_its_bias():
    probs, y = sample(0, 300)
    biased = softmax(2 * np.log(probs) + [3, 0, 0, 0], 1)
    variant, chain, *_ = selection.choose(np.stack([sample(1, 300)[0], biased]), y, range(300))
    assert variant == 1
    assert metrics.brier(selection.apply_chain(chain, biased), y) < metrics.brier(probs, y) + 0.01


@pytest.mark.parametrize("with_hidden", [False, True])
def test_a_rows_own_answer_never_reaches_its_cross_fitted_probabilities(monkeypatch, with_hidden):
    probs, y = sample(0, 40)
    probs = softmax(np.log(probs) + 4 * np.eye(4)[0], 1)
    hidden = np.random.default_rng(0).normal(np.eye(4, 9)[y], 0.3) if with_hidden else None
    groups = np.arange(40) // 2
    for fit, held in splits.folds(y, groups):
        assert not set(groups[fit]) & set(groups[held])
    folds = splits.folds
    monkeypatch.setattr(splits, "folds", lambda y, groups: folds(0 * y, groups))
    changed = np.where(groups == 0, (y + 1) % 4, y)
    before, after = (cross_fitted(Rows(probs[None], each, groups, hidden)) for each in (y, changed))
    np.testing.assert_array_equal(before[:2], after[:2])
    assert abs(before - after).max() > 1e-3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: c.Platt().transform([0.5]), "not fitted"),
        (lambda: c.Platt().fit(*sample(0)).transform([0.5]), "fitted on 4 classes"),
        (lambda: c.Histogram(bins=0), "bins"),
        (lambda: c.Dirichlet().set_params(penalty=-1).fit(*sample(0)), "penalty"),
        (lambda: c.PriorCorrection(class_shares=[1, 0]), "positive"),
        (lambda: c.PriorCorrection(class_shares=[1, 1]).fit(sample(0)[0]), "2 classes"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()

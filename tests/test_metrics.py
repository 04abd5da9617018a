import enum
import functools
import math

import calibration as uncertainty_calibration
import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import softmax
from sklearn import metrics as reference
from torchmetrics.functional import classification as torchmetrics

from semkernel import InputError, metrics


def sample(seed, n=600, n_classes=4, sharpen=1.0):
    """Probabilities, and answers drawn from them before they were sharpened."""
    rng = np.random.default_rng(seed)
    logits = 1.5 * rng.normal(size=(n, n_classes))
    y = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    return softmax(sharpen * logits, 1), y


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("n_classes", [2, 5])
def test_against_independent_libraries(seed, n_classes):
    probs, y = sample(seed, n_classes=n_classes, sharpen=2)
    tensors = torch.tensor(probs), torch.tensor(y), n_classes
    expected = {
        metrics.ece: torchmetrics.multiclass_calibration_error(*tensors, n_bins=15),
        metrics.auroc: torchmetrics.multiclass_auroc(*tensors),
        metrics.macro_f1: torchmetrics.multiclass_f1_score(*tensors),
        metrics.accuracy: torchmetrics.multiclass_accuracy(*tensors, average="micro"),
        metrics.nll: torch.nn.functional.nll_loss(tensors[0].log(), tensors[1]),
        metrics.classwise_ece: uncertainty_calibration.get_ece(probs, y, mode="marginal"),
    }
    for metric, value in expected.items():
        assert metric(probs, y) == pytest.approx(float(value), abs=1e-6), metric
        assert metric(tensors[0].requires_grad_(), tensors[1]) == metric(probs, y)
    equal_mass = uncertainty_calibration.get_ece_em(probs, y)
    assert metrics.ece(probs, y, strategy="mass") == pytest.approx(equal_mass)


@pytest.mark.parametrize("bins", [10, 15])
def test_certainty_belongs_to_the_last_bin(bins):
    assert metrics.ece([[0.95, 0.05], [1, 0]], [0, 1], bins=bins) == pytest.approx(0.475)


def test_equal_values_share_a_bin():
    assert metrics.ece([0.9] * 10, [1] * 5 + [0] * 5, strategy="mass") == pytest.approx(0.4)


@pytest.mark.parametrize("seed", range(4))
def test_with_ties_zeros_and_absent_classes_they_are_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    probs, y = rng.multinomial(4, [0.3, 0.3, 0.3, 0.1, 0], 30) / 4, rng.choice([0, 1, 4], 30)
    present, predicted = np.unique(y), probs.argmax(1)
    expected = {
        metrics.brier: reference.brier_score_loss(y, probs, labels=range(5), scale_by_half=False),
        metrics.nll: reference.log_loss(y, probs, labels=range(5)),
        metrics.macro_f1: reference.f1_score(y, predicted, average="macro", zero_division=0),
        metrics.auroc: reference.roc_auc_score(y[:, None] == present, probs[:, present]),
    }
    for metric, value in expected.items():
        assert metric(probs, y) == pytest.approx(value)


def test_worked_values():
    assert metrics.brier([0.8], [1]) == pytest.approx(0.08)
    assert metrics.brier([[0.5, 0.5, 0]], [2]) == pytest.approx(1.5)
    assert metrics.nll([[1, 0]], [1]) == pytest.approx(36.04, abs=0.01)
    assert metrics.rater_distance([0.9, 0.2], [0.5, 0.4]) == pytest.approx(0.3)
    assert metrics.auroc([[0.6, 0.3, 0.1], [0.2, 0.7, 0.1]], [0, 1]) == 1
    assert math.isnan(metrics.auroc([0.2, 0.9], [1, 1]))


def test_noise_floor_is_what_a_calibrated_model_shows():
    shown = np.mean([metrics.ece(*sample(seed, 400)) for seed in range(60)])
    assert metrics.noise_floor(sample(0, 400)[0]) == pytest.approx(shown, abs=0.005)


def test_bootstrap_matches_the_binomial_interval():
    y = np.arange(400) < 320
    value, low, high = metrics.bootstrap(metrics.accuracy, np.full(400, 0.9), y)
    assert (value, low, high) == pytest.approx((0.8, 0.8 - 0.0392, 0.8 + 0.0392), abs=0.005)


@pytest.mark.parametrize(
    ("probs", "y", "message"),
    [
        ([[2.0, -1.0]], [0], r"\[0, 1\], but row 0 has 2"),
        ([[0.5, 0.5], [math.nan, 0.5]], [0, 1], "row 1 has nan"),
        ([[0.5, 0.1]], [0], "sum to 1; row 0 gives 0.6"),
        ([], [], "shape"),
        ([[0.5, 0.5]], [2], "0 to 1, got 2"),
        ([[0.5, 0.5]], [0.5], "got 0.5"),
        ([[0.5, 0.5]], [0, 1], r"shape \(1,\)"),
        ([[0.5, 0.5]], ["joy"], "y must be .* numbers"),
    ],
)
def test_bad_input_is_named(probs, y, message):
    with pytest.raises((ValueError, TypeError), match=message):
        metrics.ece(probs, y)


TAKING_ANSWERS = [
    *(metrics.ece, metrics.classwise_ece, metrics.reliability, metrics.brier, metrics.nll),
    *(metrics.accuracy, metrics.macro_f1, metrics.auroc),
    functools.partial(metrics.bootstrap, metrics.ece, resamples=5),
]


@pytest.mark.parametrize("metric", TAKING_ANSWERS)
def test_answers_may_be_labels(metric):
    probs, y = sample(0, 40, 3)
    for classes in (["joy", "anger", "fear"], [1, 2, 3], [2, 0, 1], list(enum.Enum("E", "a b c"))):
        labels = [classes[i] for i in y]
        np.testing.assert_array_equal(metric(probs, labels, classes=classes), metric(probs, y))
    with pytest.raises(TypeError, match="pass classes="):
        metric(probs, ["joy"] * 40)


@pytest.mark.parametrize(
    "holder",
    [
        np.array,
        torch.tensor,
        lambda values: list(torch.tensor(values)),
        lambda values: np.array(values, dtype=object),
        lambda values: pd.Series(values, index=range(len(values), 0, -1), dtype="category"),
    ],
)
def test_labels_in_any_container(holder):
    assert metrics.accuracy([0.9, 0.2, 0.3], holder([0, 1, 0]), classes=holder([1, 0])) == 2 / 3


@pytest.mark.parametrize(
    ("y", "classes", "error", "message"),
    [
        (["a", "c"], ["a", "b"], InputError, r"y\[1\] is 'c', which is not one"),
        ([1, 0], [1, 2], InputError, r"y\[1\] is 0,"),
        ([0, 1], ["a", "b"], InputError, r"y\[0\] is 0,"),
        (["a", None], ["a", "b"], InputError, r"y\[1\] is None,"),
        (["a", "b"], ["a", "b", "c"], InputError, "each of the 2 columns once"),
        (["a", "a"], ["a", "a"], InputError, "each of the 2 columns once"),
        (["a", "b"], {"a", "b"}, TypeError, "classes must be a flat list"),
        ([["a"], ["b"]], ["a", "b"], TypeError, "y must be a flat list"),
        (["a"], ["a", "b"], ValueError, r"shape \(2,\)"),
    ],
)
def test_bad_labels_are_named(y, classes, error, message):
    with pytest.raises(error, match=message):
        metrics.brier([0.5, 0.5], y, classes=classes)

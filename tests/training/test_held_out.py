import numpy as np
import pytest
import torch

from semkernel.training import CalibrationLoss, held_out
from tests.test_metrics import sample


@pytest.mark.parametrize(
    ("n_rows", "size"), [(20, 4), (400, 80), (800, 100), (2000, 200), (50_000, 1000)]
)
def test_how_many_rows_are_held_out(n_rows, size):
    assert held_out.size_for(n_rows) == size


@pytest.mark.parametrize(("sharpen", "low", "high"), [(0.6, 0, 0), (1, 5, 30), (2, 99, 100)])
def test_how_often_a_model_counts_as_overconfident(sharpen, low, high):
    samples = (sample(seed, 200, sharpen=sharpen) for seed in range(100))
    assert low <= sum(held_out.is_overconfident(*each) for each in samples) <= high


@pytest.mark.parametrize(
    ("answers", "predictions", "expected"),
    [
        ([50, 50], [0, 100], 1),
        ([50, 50], [93, 7], 0),
        ([50, 50], [80, 20], None),
        ([95, 5], [100, 0], 0),
        ([95, 5], [98, 2], None),  # a rare class is rightly predicted less often than it occurs
        ([45, 45, 10], [50, 50, 0], None),
    ],
)
def test_collapse(answers, predictions, expected):
    classes = np.arange(len(answers))
    probs = np.eye(len(answers))[classes.repeat(predictions)]
    assert held_out.collapsed_to(probs, classes.repeat(answers)) == expected


def test_a_model_that_knows_only_the_majority_is_not_yet_overconfident():
    loss = CalibrationLoss("platt_binning_pinned")
    loss.refresh(torch.tensor([[5.0, 0]] * 100), torch.tensor([0] * 70 + [1] * 30))
    assert not loss.is_overconfident


@pytest.mark.parametrize("n_rows", [4, 99])
def test_rows_that_are_all_right_earn_the_confidence_that_their_number_allows(n_rows):
    temperature = held_out.fit_temperature(np.tile([0.4, 0.6], (n_rows, 1)), np.ones(n_rows, int))
    assert 1.5 ** (1 / temperature) == pytest.approx(n_rows, rel=1e-3)  # the odds


def test_a_few_rows_with_one_narrow_miss_earn_no_certainty():
    probs = np.array([[0.4, 0.6]] * 11 + [[0.5001, 0.4999]])
    assert 1.5 ** (1 / held_out.fit_temperature(probs, np.ones(12, int))) == pytest.approx(11, 0.01)

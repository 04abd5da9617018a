import io
import math

import numpy as np
import pytest
import torch

from semkernel import calibration
from semkernel.calibration import curves
from semkernel.training import CalibrationLoss
from semkernel.training.loss import METHODS
from tests.test_metrics import sample


def refreshed(method, **options):
    probs, y = sample(0, sharpen=2)
    loss = CalibrationLoss(method, **options)
    loss.refresh(torch.tensor(probs).log(), torch.tensor(y))
    return loss


@pytest.mark.parametrize("distance", ["kl", "squared"])
def test_loss_and_gradient_of_a_case_worked_by_hand(distance):
    loss = CalibrationLoss("poscal", weight=0.5, bins=3, distance=distance)
    # Four rows give class 1 a probability of 0.8 and three of them have it, so q is 0.75 there.
    loss.refresh(torch.tensor([[0.2, 0.8]] * 4).log(), torch.tensor([1, 1, 1, 0]))
    logits = torch.tensor([[0.1, 0.9], [0.5, 0.5]], dtype=torch.float64).log().requires_grad_()
    value = loss(logits, torch.tensor([0, 1]))
    value.backward()

    # The second row falls in an empty bin. In the first, both classes are equally far off.
    if distance == "kl":
        gap, slope = 0.75 * math.log(0.75 / 0.9) + 0.25 * math.log(0.25 / 0.1), 0.9 - 0.75
    else:
        gap, slope = (0.9 - 0.75) ** 2, 2 * (0.9 - 0.75) * 0.9 * 0.1
    assert value.item() == pytest.approx((-math.log(0.1) - math.log(0.5) + 0.5 * 2 * gap) / 2)
    first = (0.9 + 0.5 * 2 * slope) / 2
    np.testing.assert_allclose(logits.grad, [[-first, first], [0.25, -0.25]])


@pytest.mark.parametrize("top", [False, True])
def test_platt_binning_targets_are_the_calibrators_output(top):
    loss = refreshed("platt_binning_top" if top else "platt_binning", distance="squared")
    fitted = calibration.PlattBinning(top_label=top).fit(*sample(0, sharpen=2)).curves_
    probs = sample(1, 50, sharpen=2)[0]
    p = probs.max(1, keepdims=True) if top else probs
    q = np.stack([curves.apply(*pair) for pair in zip(fitted, p.T, strict=True)], 1)
    penalty = loss.penalty(torch.tensor(probs).log()).item()
    assert penalty == pytest.approx(((p - q) ** 2).sum(1).mean(), rel=1e-5)


@pytest.mark.parametrize("method", METHODS)
def test_no_penalty_before_a_refresh_and_the_same_after_a_reload(method):
    logits, y = torch.randn(9, 4), torch.randint(4, (9,))
    fresh, loss = CalibrationLoss(method), refreshed(method)
    assert fresh(logits, y) == torch.nn.functional.cross_entropy(logits, y) < loss(logits, y)
    torch.save(loss.state_dict(), file := io.BytesIO())
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert fresh(logits, y) == loss(logits, y)
    assert loss(logits, y.index_fill(0, torch.tensor([8]), -100)) == pytest.approx(
        loss(logits[:8], y[:8])
    )


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_mixed_precision_and_saturated_rows(method, dtype):
    logits = torch.tensor([[6e4, -6e4, 0, 0], [1, 2, 0.5, 0]], dtype=dtype, requires_grad=True)
    loss, y = refreshed(method, distance="kl"), torch.tensor([0, 1])
    expected = loss(logits.float(), y)
    with torch.autocast("cpu", dtype):
        value = loss.to(dtype)(logits, y)
    value.backward()
    assert value == expected
    assert logits.grad.isfinite().all()


def test_schedule_and_sample():
    loss = CalibrationLoss("platt_binning", refresh_every=3, refresh_rows=5)
    due = {step: loss.rows_to_refresh(100) for step in range(8) if loss.is_due(step, 0)}
    assert list(due) == [3, 6]
    assert due[3] != due[6]
    assert len(set(due[3])) == 5


@pytest.mark.parametrize(
    "options",
    [
        {"method": "pb"},
        {"weight": -1},
        {"bins": 0},
        {"distance": "l1"},
        {"refresh_rows": 5, "method": "platt_binning_pinned"},
    ],
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        CalibrationLoss(**options)

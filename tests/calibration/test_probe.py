import json

import numpy as np
import pytest
from scipy.special import softmax

from semkernel import metrics
from semkernel.calibration import selection
from semkernel.calibration.probe import Probe, Regression
from tests.test_metrics import sample


def states(y, signal, width=40):
    """As in real models, a few dimensions are huge or constant."""
    hidden = np.random.default_rng(0).normal(signal * np.eye(4, width)[y])
    hidden[:, 0] = 300 + 20 * hidden[:, 0]
    hidden[:, -1] = 7
    return hidden.astype(np.float32)


def test_it_is_chosen_where_the_hidden_state_knows_more():
    probs, y = sample(0, 400)
    hidden = states(y, signal=3)
    probe = selection.choose(probs[None, :200], y[:200], range(200), hidden[:200]).probe
    reopened = Probe(**{k: np.array(v) for k, v in json.loads(json.dumps(probe.to_dict())).items()})
    found = reopened.transform(probs[200:], hidden[200:])
    assert metrics.brier(found, y[200:]) < 0.5 * metrics.brier(probs[200:], y[200:])


def test_it_is_left_out_where_the_hidden_state_is_noise():
    probs, y = sample(0, 200)
    assert selection.choose(probs[None], y, range(200), states(y, signal=0)).probe is None


@pytest.mark.parametrize(("n_rows", "width"), [(12, 400), (300, 400), (300, 8)])
def test_the_saved_weights_are_the_regression_that_was_validated(n_rows, width):
    probs, y = sample(1, n_rows)
    probs[0], y = [1, 0, 0, 0], y % 3  # an exact zero, and a class that is never the answer
    hidden, rows = states(y, 1, width), np.arange(n_rows)
    regression = Regression(probs, hidden)
    blend = {1.0: 0.3, 0.1: 0.9}
    found = regression.probe(y, blend).transform(probs, hidden)
    fits = zip(regression._path(rows, y, list(blend)), blend.values(), strict=True)
    logits = sum(share * regression._logits(fit, rows) for fit, share in fits)
    np.testing.assert_allclose(found, softmax(logits, 1), atol=1e-4)

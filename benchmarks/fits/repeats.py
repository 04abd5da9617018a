"""The error bound on made-up files whose texts repeat."""

from collections.abc import Callable

import numpy as np
from scipy.special import expit

from semkernel.classifier import fitting
from semkernel.classifier.fitting import Rows

MAX_ERROR, CONFIDENCE_LEVEL = 0.05, 0.9
_WIDTH, _N_FRESH = 64, 20_000

# From a generator: the file that is fitted on, and the rows that come later.
Scenario = Callable[[np.random.Generator, int], tuple[Rows, Rows]]


def new_texts(rng: np.random.Generator, n: int) -> Rows:
    """A calibrated model. Its hidden states are noise, which a probe can only learn by heart."""
    p = expit(rng.normal(0, 4, n))
    names = [f"{each:x}" for each in rng.integers(1 << 62, size=n)]
    y = (rng.random(n) < p).astype(int)
    return Rows(np.stack([1 - p, p], 1)[None], y, names, rng.normal(size=(n, _WIDTH)))


def with_stock_messages(share: float, error: float) -> Scenario:
    """Ten texts, of which the model is sure, make up this share of the rows."""

    def scenario(rng: np.random.Generator, n: int) -> tuple[Rows, Rows]:
        rows = new_texts(rng, n + _N_FRESH)
        rows.variants[0, :10] = np.abs(np.eye(2)[np.arange(10) % 2] - 0.01)
        is_stock = (rng.random(len(rows.y)) < share) | (np.arange(len(rows.y)) < 10)
        rows = rows.take(np.where(is_stock, rng.integers(10, size=len(rows.y)), range(len(rows.y))))
        y = np.where(
            is_stock, rows.variants[0].argmax(1) ^ (rng.random(len(rows.y)) < error), rows.y
        )
        rows = rows._replace(y=y)
        return rows.take(np.arange(n)), rows.take(np.arange(n, n + _N_FRESH))

    return scenario


def with_copies(share: float, times: int) -> Scenario:
    """This share of the file's texts are there several times, and none of them comes again."""

    def scenario(rng: np.random.Generator, n: int) -> tuple[Rows, Rows]:
        n_texts = round(n / (1 + share * (times - 1)))
        copies = np.where(np.arange(n_texts) < share * n_texts, times, 1)
        return new_texts(rng, n_texts).take(np.arange(n_texts).repeat(copies)), new_texts(
            rng, _N_FRESH
        )

    return scenario


SCENARIOS = {
    "no repeats": with_copies(0, 1),
    "30% are ten stock messages, with split answers": with_stock_messages(0.3, 0.5),
    "30% are ten stock messages, 12% of them wrong": with_stock_messages(0.3, 0.12),
    "30% are ten stock messages, all right": with_stock_messages(0.3, 0),
    "each text three times": with_copies(1, 3),
    "a third of the texts five times": with_copies(1 / 3, 5),
}


def outcomes(scenario: Scenario, n_rows: int, n_draws: int) -> tuple[float, float, float]:
    """The shares of draws in which it was reached and was broken, and of rows that it answered."""
    found = np.zeros((n_draws, 3))
    for seed in range(n_draws):
        given, fresh = scenario(np.random.default_rng(seed), n_rows)
        fit, _ = fitting.with_error_bound(given, MAX_ERROR, CONFIDENCE_LEVEL)
        if (threshold := fit.correction.error_bound.min_confidence) is not None:
            confidence, is_right = fitting.grade(fit.probs(fresh), fresh.y)
            answered = confidence >= threshold
            found[seed] = 1, 1 - is_right[answered].mean() > MAX_ERROR, answered.mean()
    return tuple(found.mean(0))

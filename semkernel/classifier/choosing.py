"""Choosing the texts that are most worth labelling: those that stand for all the others."""

import random
from collections.abc import Sequence

import numpy as np

from semkernel._utils.arrays import Floats
from semkernel._utils.progress import Progress
from semkernel._utils.splits import group_of
from semkernel.classifier.definition import Definition
from semkernel.classifier.fitted_texts import plain_digest
from semkernel.engine.core import Engine
from semkernel.engine.question import Question
from semkernel.errors import InputError

DEFAULT_SAMPLE, MAX_SAMPLE = 1000, 10_000  # each pair of them is compared
_MOST_CHOSEN = 0.05  # of the rows behind an error bound


def checked_sample(n: int, sample: int | None) -> int:
    """Gives how many texts the model is to read."""
    sample = min(max(DEFAULT_SAMPLE, 4 * n), MAX_SAMPLE) if sample is None else sample
    if not n <= sample <= MAX_SAMPLE:
        raise InputError(
            f"cannot choose {n:,} of a sample of {sample:,}; a sample has {MAX_SAMPLE:,} at most"
        )
    return sample


def digest_of(text: str) -> str:
    """Hashes a chosen text, alike for its copies, so that a pickled classifier holds no text."""
    return plain_digest(group_of(text))


def check_random(n_chosen: int, n_rows: int) -> None:
    """Refuses an error bound on chosen rows, which are easier than the texts that will come."""
    if n_chosen > _MOST_CHOSEN * n_rows:
        raise InputError(
            f"an error bound needs rows that were drawn at random, and {n_chosen:,} of these "
            f"{n_rows:,} were chosen as the most informative; leave those out, or add random ones "
            "(`semkernel choose --random` draws them)"
        )


def candidates(definition: Definition, texts: Sequence[str], sample: int) -> list[int]:
    """Draws the places of different texts, leaving out those whose answers are known already."""
    seen = {"", *(group_of(text) for text, _ in definition.examples)}
    found: list[int] = []
    for place in random.Random(0).sample(range(len(texts)), len(texts)):
        if len(found) < sample and (group := group_of(texts[place])) not in seen:
            seen.add(group)
            found.append(place)
    fitted = definition.answered_texts
    is_known = fitted and fitted.among([texts[place] for place in found])
    return sorted(place for i, place in enumerate(found) if not (is_known and is_known[i]))


def most_informative(
    engine: Engine, question: Question, texts: Sequence[str], n: int, progress: Progress | None
) -> list[int]:
    """Runs the model over the texts, and gives the places of up to `n`."""
    found = engine.compare(texts, question, [question.scorer.recipe], progress, with_hidden=True)
    rows = np.flatnonzero(~np.isnan(found.probs[0]).any(1))
    hidden = None if found.hidden is None else found.hidden[rows]
    return rows[covering(found.probs[0, rows], hidden, n)].tolist() if len(rows) else []


def covering(probs: Floats, hidden: Floats | None, n: int) -> list[int]:
    """Picks, each time, the row that most raises the others' likeness to their nearest pick.

    Rows are alike if the model gives them the same labels, and if their states are near. So every
    label that occurs gets a typical row before a common one gets its tenth.
    """
    views = [np.sqrt(probs)]
    if hidden is not None and hidden.size:
        views.append((hidden - hidden.mean(0)) / hidden.std(0).clip(min=1e-6))
    unit = np.hstack([x / np.linalg.norm(x, axis=1, keepdims=True).clip(min=1e-9) for x in views])
    unit = unit.astype(np.float32)
    gains = (unit @ unit.T).clip(min=0)
    chosen: list[int] = []
    for _ in range(min(n, len(probs))):
        totals = gains.sum(1)
        totals[chosen] = -1
        chosen.append(int(totals.argmax()))
        np.maximum(gains - gains[chosen[-1]], 0, out=gains)
    return chosen

"""The teacher's part of distilling: which texts it labels, and keeping what it has said."""

import hashlib
import heapq
import json
import random
import warnings
from collections.abc import Iterable, Sequence

import numpy as np

from semkernel._utils.arrays import Floats
from semkernel._utils.iteration import chunks
from semkernel._utils.journal import Journal
from semkernel._utils.splits import group_of
from semkernel.classifier.core import Classifier
from semkernel.classifier.fitted_texts import FittedTexts, training_texts
from semkernel.engine.predictions import Note, warn_of_notes
from semkernel.engine.reading import Progress
from semkernel.errors import InputError, SemkernelWarning, ServerError
from semkernel.scoring.label_mass import LOW_LABEL_MASS, low_mass_message

_ROWS_CHECKED = 16
_ROUNDING = 0.05  # in bfloat16, another batch moves a probability by up to 0.035


def sampled(texts: Iterable[str], size: int, seed: int) -> list[str]:
    """Draws up to `size` different texts from a stream, holding no more than twice as many.

    Each row draws a lot, so a text that often recurs is the likelier to be among them.
    """
    rng, highest = random.Random(seed), 1.0
    kept: dict[str, tuple[float, str]] = {}
    for text in texts:
        if (lot := rng.random()) < highest and (group := group_of(text)):
            kept[group] = min(kept.get(group, (1.0, "")), (lot, text))
            if len(kept) > 2 * size:
                kept = dict(heapq.nsmallest(size, kept.items(), key=lambda each: each[1]))
                highest = max(kept.values())[0]
    return [text for _, text in sorted(kept.values())[:size]]


def known_texts(teacher: Classifier) -> list[FittedTexts | None]:
    """Gives the texts whose answers the teacher has learnt, and so may pass on."""
    known = teacher.definition
    fitted = (
        known.fitted_texts if known.correction.trust else None
    )  # a fit without answers has none
    return [fitted, FittedTexts.of(text for text, _ in known.examples), training_texts(known.model)]


def run_of(teacher: Classifier, texts: Sequence[str]) -> dict[str, object]:
    """Describes the work, for the journal. `probs_of` notices another teacher by its answers."""
    digest = hashlib.sha256(json.dumps(texts).encode()).hexdigest()
    return {"texts": digest, "labels": teacher.definition.labels.names}


def probs_of(
    teacher: Classifier, texts: Sequence[str], journal: Journal, progress: Progress
) -> Floats:
    """Gives `[N, L]`, and asks only about the texts that the journal lacks."""
    _check_same_teacher(teacher, texts, journal)
    progress(journal.n_rows)
    for block in chunks(texts[journal.n_rows :], teacher.engine.source.batch_size):
        found = teacher.classify(block, progress=progress, warn=False)
        if len(block) > 1 and found.failed.all():
            raise ServerError(f"the server answered none of {len(block)} texts in a row")
        journal.append([record[2:] for record in found.records()])
    rows = list(journal.records())  # the label mass, the probabilities, and the notes
    numbers = np.array([row[:-1] for row in rows], dtype=float)
    notes = [[Note(each) for each in row[-1].split(", ")] if row[-1] else [] for row in rows]
    if len(low := numbers[numbers[:, 0] < LOW_LABEL_MASS, 0]):
        message = low_mass_message(low.mean(), f"{len(low):,} of {len(rows):,} texts")
        warnings.warn(message, SemkernelWarning, stacklevel=3)
    warn_of_notes(notes, stacklevel=3, unscored="are left out")
    return numbers[:, 1:]


def _check_same_teacher(teacher: Classifier, texts: Sequence[str], journal: Journal) -> None:
    """Asks again about a few texts. That covers the weights, the prompts and any fit at once."""
    if rows := list(zip(texts, journal.records(), strict=False))[-_ROWS_CHECKED:]:
        before = np.array([row[1:-1] for _, row in rows], dtype=float)
        now = teacher.classify([text for text, _ in rows], warn=False).probs
        if (abs(now - before) > _ROUNDING).any():
            raise InputError(
                "cannot resume, as the teacher now answers differently; --overwrite without "
                "--resume starts again"
            )

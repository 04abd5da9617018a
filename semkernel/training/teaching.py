"""The teacher's part of distilling: which texts it labels, and keeping what it has said."""

import heapq
import math
import random
import warnings
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from semkernel._utils.arrays import Floats
from semkernel._utils.iteration import chunks
from semkernel._utils.journal import Journal
from semkernel._utils.progress import Progress
from semkernel._utils.splits import group_of
from semkernel.classifier.core import Classifier
from semkernel.classifier.fitted_texts import FittedTexts, plain_digest, training_texts
from semkernel.engine.predictions import Note, warn_of_notes
from semkernel.errors import InputError, SemkernelWarning
from semkernel.scoring.label_mass import LOW_LABEL_MASS, low_mass_message

_ROWS_CHECKED = 16
_ROUNDING = 0.05  # on average. In bfloat16, another batch moves a probability by up to 0.035.


class _Taught(NamedTuple):
    """The teacher's result for a text. In the journal it follows the text's digest."""

    probs: list[float]
    label_mass: float
    notes: Sequence[str]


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
    definition = teacher.definition
    examples = FittedTexts.of(text for text, _ in definition.examples)
    return [definition.answered_texts, examples, training_texts(definition.model)]


def probs_of(
    teacher: Classifier, texts: Sequence[str], journal: Journal, progress: Progress
) -> Floats:
    """Gives `[N, L]`, and asks only about the texts that the journal lacks."""
    kept = {digest: _Taught(*rest) for digest, *rest in journal.records()}
    taught = {text: kept[key] for text in texts if (key := plain_digest(text)) in kept}
    if kept:
        _check_same_work(teacher, taught)
    progress(len(taught))
    for block in chunks([x for x in texts if x not in taught], teacher.engine.source.batch_size):
        found = teacher.classify(block, progress=progress, warn=False)
        rows = map(_Taught, found.probs.tolist(), found.label_mass.tolist(), found.notes)
        taught |= zip(block, rows, strict=True)
        journal.append([[plain_digest(text), *taught[text]] for text in block])
    if low := [x.label_mass for x in taught.values() if x.label_mass < LOW_LABEL_MASS]:
        where = f"{len(low):,} of {len(texts):,} texts"
        message = low_mass_message(sum(low) / len(low), where, teacher.definition.is_users_prompt)
        warnings.warn(message, SemkernelWarning, stacklevel=3)
    notes = [map(Note, each.notes) for each in taught.values()]
    warn_of_notes(notes, stacklevel=3, unscored="are left out")
    return np.array([taught[text].probs for text in texts])


def _check_same_work(teacher: Classifier, taught: dict[str, _Taught]) -> None:
    """Asks again about a few texts. That covers the weights, the prompts and any fit at once."""
    advice = "--overwrite without --resume starts again"
    if not taught:
        raise InputError(f"cannot resume, as the interrupted run had other texts; {advice}")
    some = list(taught)[:: math.ceil(len(taught) / _ROWS_CHECKED)]
    gaps = abs(teacher.classify(some, warn=False).probs - [taught[text].probs for text in some])
    if np.nan_to_num(gaps).max(1).mean() > _ROUNDING:
        raise InputError(f"cannot resume, as the teacher now answers differently; {advice}")

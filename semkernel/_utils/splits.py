"""Every split of rows into those that are learnt from and those that are scored.

Files repeat texts, for two reasons. Stock messages recur, and will again. And rows get copied, by
a join or an export, which says nothing of the rows to come. A claim about new texts needs all
copies on one side; a claim about the rows to come needs them counted as often as they occur.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from sklearn.model_selection import train_test_split

from semkernel._utils.arrays import Ints

Groups = Sequence[Hashable]  # a key for each row, which copies of a text share

N_FOLDS = 5


class Fold(NamedTuple):
    """The rows to fit on, and the rows held out."""

    fit: Ints  # row numbers
    held: Ints


class Halves(NamedTuple):
    """The rows to fit on, and the two samples that a bound must hold for."""

    fit: Ints
    held: Ints  # a random half of the rows, with whatever texts recur
    new: Ints  # a row of each text that the fit does not see


def group_of(text: str) -> str:
    """Gives a key that copies share, even if their case, spaces or punctuation differ."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    return " ".join(re.sub(r"""[.,;:!?'"‘’“”]""", " ", folded).split()) or text.strip()


def folds(y: Ints, groups: Groups) -> Iterator[Fold]:
    """Deals the groups out class by class. scikit-learn's splitters refuse rare classes."""
    class_of = dict(zip(groups, y, strict=True))
    distinct = list(class_of)
    if len(distinct) < 2:
        raise ValueError("cross-validation needs at least two different texts")
    shuffled = [distinct[i] for i in np.random.default_rng(0).permutation(len(distinct))]
    fold_of = {g: i % N_FOLDS for i, g in enumerate(sorted(shuffled, key=class_of.__getitem__))}
    dealt = np.array([fold_of[group] for group in groups])
    for fold in np.unique(dealt):
        yield Fold(np.flatnonzero(dealt != fold), np.flatnonzero(dealt == fold))


def hold_out(groups: Groups, size: int, seed: int, y: Sequence[int] | None = None) -> Fold:
    """Holds out one row of each of `size` groups, and leaves their other rows out.

    Given `y`, each class gets its share of them.
    """
    rows_of = _rows_of(groups)
    firsts = [rows[0] for rows in rows_of.values()]
    if y is None:
        shuffled = np.random.default_rng(seed).permutation(firsts)
        kept, held = np.sort(shuffled[size:]), shuffled[:size]
    else:
        classes = [y[row] for row in firsts]
        by_class = classes if min(Counter(classes).values()) > 1 else None
        kept, held = train_test_split(firsts, test_size=size, stratify=by_class, random_state=seed)
    return Fold(np.array([row for first in kept for row in rows_of[groups[first]]]), np.array(held))


def halves(y: Ints, groups: Sequence[str], is_new: Any = True) -> Halves:
    """Splits the rows at random, in the same way whatever their order.

    `is_new` is false for rows that the model was trained on. Those are never in `fit` or `new`.
    """
    rng, is_new = np.random.default_rng(0), np.broadcast_to(is_new, len(y))
    shuffled = rng.permutation(
        sorted(range(len(y)), key=lambda row: (groups[row], y[row].tolist()))
    )
    held, fit = np.split(shuffled, [len(y) // 2])
    shuffled, fit = shuffled[is_new[shuffled]], fit[is_new[fit]]
    copies, seen = Counter(compress(groups, is_new)), list(dict.fromkeys(groups[x] for x in fit))
    if 2 * sum(n > 1 for n in copies.values()) > len(copies):
        # Most texts repeat, so the fit would see nearly all, and leave none to test as new.
        seen = sorted(seen)
        seen = [seen[i] for i in rng.permutation(len(seen))[: (len(copies) + 1) // 2]]
    is_seen = dict.fromkeys(seen).__contains__
    new = {groups[row]: row for row in shuffled if not is_seen(groups[row])}
    fit = fit[[is_seen(groups[row]) for row in fit]]
    return Halves(fit, held, np.array(list(new.values()), dtype=np.int64))


def resamples(groups: Groups, n: int, seed: int) -> Iterator[Ints]:
    """Draws the groups with replacement, for a bootstrap."""
    rng, rows = np.random.default_rng(seed), list(_rows_of(groups).values())
    for _ in range(n):
        drawn = rng.integers(len(rows), size=len(rows))
        yield drawn if len(rows) == len(groups) else np.concatenate([rows[i] for i in drawn])


def _rows_of(groups: Groups) -> dict[Hashable, list[int]]:
    rows_of: dict[Hashable, list[int]] = {}
    for row, group in enumerate(groups):
        rows_of.setdefault(group, []).append(row)
    return rows_of

"""Distilling a classifier into a small encoder, from the sample to the report."""

import math
import os
import statistics
import timeit
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from semkernel._utils import extras, journal
from semkernel._utils.arrays import Floats, checked_count
from semkernel._utils.progress import Progress, no_progress
from semkernel._utils.splits import group_of
from semkernel.classifier.answers import check_not_shown, check_same_index, read_each_answer
from semkernel.classifier.core import Classifier
from semkernel.classifier.report import in_brief
from semkernel.engine import legibility
from semkernel.engine.records import Layout, Record, Texts
from semkernel.errors import InputError, SemkernelWarning
from semkernel.scoring.labels import name_of
from semkernel.training import held_out, teaching

DEFAULT_STUDENT = "sentence-transformers/all-MiniLM-L6-v2"
MIN_TEXTS = 20
_LONGEST = 512  # tokens, as most encoders have positions
_EPOCHS, _FEWEST_ROWS_SEEN = (4, 20), 6000  # a small sample is gone through more often
_ROWS_TIMED = 128


class DistilReport(NamedTuple):
    """What `distil` trained on, and how the student compares. It prints as sentences.

    Attributes:
        n_texts: the different texts that the student was trained on.
        n_answers: how many of those had an answer, which took the teacher's place.
        n_held_out: the further texts on which the two were compared.
        agreement: the share of those for which both have the same prediction.
        distance: the probability that they place differently, on average: half the sum of the
            gaps, or with `multi_label` their mean.
        teacher_speed, student_speed: rows a second, on up to 128 of those texts.
        without_example: the labels that were no text's answer or prediction.
    """

    n_texts: int
    n_answers: int
    n_held_out: int
    agreement: float
    distance: float
    teacher_speed: float
    student_speed: float
    without_example: list[Any]

    def __str__(self) -> str:
        unlearnt = in_brief([str(name_of(each)) for each in self.without_example])
        return (
            f"Trained on {self.n_texts:,} texts, {self.n_answers:,} of them with answers."
            + f" No example of: {unlearnt}." * bool(self.without_example)
            + f"\nOn {self.n_held_out:,} held-out texts the student has the teacher's prediction "
            f"for {self.agreement:.1%}, and places {self.distance:.1%} of the probability "
            f"differently.\nIt is {self.student_speed / self.teacher_speed:.1f} times as fast: "
            f"{self.student_speed:,.0f} rows a second, against {self.teacher_speed:,.1f}."
        )


def distil(
    teacher: Classifier,
    texts: Texts,
    output: str | os.PathLike[str],
    *,
    answers: Iterable[Any] | None = None,
    student: str | os.PathLike[str] | None = None,
    sample: int = 2000,
    epochs: float | None = None,
    learning_rate: float = 1e-4,
    seed: int = 0,
    use_cpu: bool = False,
    trust_remote_code: bool = False,
    resume: bool = False,
    overwrite: bool = False,
    progress: Progress | None = None,
    training_progress: Progress | None = None,
) -> DistilReport:
    """Train a small encoder to give a classifier's probabilities. It needs the `train` extra.

    The result is a transformers folder with the teacher's labels, `other` and columns, which
    `Classifier(output)` opens. It has neither the teacher's `min_confidence` nor its error bound.

    Args:
        teacher: the classifier, fitted or not.
        texts: N strings or records, like those that the student is to get. At least 20 differ.
        output: the student's folder.
        answers: N of them as for `Classifier.fit`, with None for most. Every row that has one is
            used, with its answer in place of the teacher's probabilities.
        student: the name or folder of the encoder to start from; by default four of the six
            layers of sentence-transformers/all-MiniLM-L6-v2.
        sample: how many different texts to draw at random for the teacher.
        epochs: by default 4, and up to 20 for a small sample.
        learning_rate: for all but the last layer.
        seed: for the sample and the training.
        use_cpu: train there even if there is a GPU.
        trust_remote_code: allow `student` to run code of its own.
        resume: go on from an interrupted run, whose teacher's work is in `<output>.partial`.
        overwrite: write into a folder in use; and without `resume`, drop an interrupted run.
        progress: called now and then with the number of further texts that the teacher has done.
        training_progress: called after that, with the further share of the training that is done.

    Returns:
        A `DistilReport`.

    Raises:
        ValueError: there are too few texts, an answer is not a label, the student cannot be loaded
            or cannot read the texts, the folder is in use, or `resume` meets another teacher,
            or none of its texts.
        ServerError: the teacher's server fails to answer.

    Examples:
        >>> import semkernel as sk
        >>> teacher = sk.Classifier("google/flan-t5-small", ["positive", "negative"])
        >>> words = "great dull superb awful lovely boring fine bad moving poor".split()
        >>> texts = [f"The {thing} is {word}." for thing in ("film", "book") for word in words]
        >>> sk.distil(teacher, texts, "student", epochs=8).n_held_out
        4
        >>> sk.Classifier("student").predict(["It is wonderful."]).tolist()
        ['positive']
    """
    extras.require("train", "distil")
    from semkernel.training import finetuning
    from semkernel.training import student as learning

    if not isinstance(teacher, Classifier):
        raise TypeError(f"the teacher must be a Classifier, got {teacher!r}")
    if not (0 < learning_rate < math.inf and (epochs is None or 0 < epochs < math.inf)):
        raise InputError(f"epochs and learning_rate must be positive: {epochs}, {learning_rate}")
    check_folder(output := Path(output).expanduser(), resume, overwrite)
    known, given = teacher.definition, teacher.question.layout.texts(texts)
    answered = {} if answers is None else _answered(teacher, texts, given, answers)
    drawn = teaching.sampled(given, checked_count("sample", sample), seed)
    unanswered = [text for text in drawn if group_of(text) not in answered]
    check_enough(len(unanswered) + len(answered))
    rows, targets, n_held = _rows(unanswered, list(answered.values()), len(known.labels.names))
    has_answer, shown = ~np.isnan(targets[:, 0]), _as_shown(rows)

    epochs = epochs or float(np.clip(_FEWEST_ROWS_SEEN // (len(rows) - n_held), *_EPOCHS))
    schedule = finetuning.Schedule(epochs, 32, learning_rate, _LONGEST, seed)
    base, names = os.path.expanduser(student or DEFAULT_STUDENT), known.labels.names
    tuning = finetuning.FineTuning(base, names, schedule, trust_remote_code, known.multi_label)
    if not student:
        learning.shrink(tuning.model)
    lost, remarks = tuning.check_texts(shown, "--student")
    for remark in remarks:
        warnings.warn(f"in the student, {remark}", SemkernelWarning, stacklevel=2)

    # Like lengths together, so that short blocks lose little to padding.
    asked = [row for row in range(len(rows)) if row < n_held or not has_answer[row]]
    asked.sort(key=lambda row: -len(rows[row]))
    to_ask, probs = [rows[row] for row in asked], np.full_like(targets, np.nan)
    output.resolve().parent.mkdir(parents=True, exist_ok=True)
    with journal.open_journal(output.resolve(), {"labels": names}, resume, overwrite) as kept:
        probs[asked] = teaching.probs_of(teacher, to_ask, kept, progress or no_progress)
        targets[~has_answer] = probs[~has_answer]
        is_usable = ~np.isnan(targets[:, 0]) & (lost <= legibility.ILLEGIBLE)
        held = np.flatnonzero((is_usable & ~np.isnan(probs[:, 0]))[:n_held])
        fit = n_held + np.flatnonzero(is_usable[n_held:])
        check_enough(len(fit) + len(held) if len(held) else 0, " that both models can read")

        fit_texts, held_texts = [shown[row] for row in fit], [shown[row] for row in held]
        learning.train(tuning, fit_texts, targets[fit], use_cpu, training_progress or no_progress)
        learning.calibrate(tuning, held_texts, targets[held])
        tuning.save(output, fit_texts, known.labels, known.other, teaching.known_texts(teacher))
    pupil = Classifier(output, device=tuning.model.device, trust_remote_code=trust_remote_code)
    learnt = _decisions(targets[fit], known.multi_label).any(0)
    return DistilReport(
        len(fit),
        int(has_answer[fit].sum()),
        len(held),
        *_compared(probs[held], pupil.classify(held_texts).probs, known.multi_label),
        _speed(teacher, [rows[row] for row in held], turns=1),
        _speed(pupil, held_texts, turns=5),
        [
            label
            for label, is_learnt in zip(known.labels.values, learnt, strict=True)
            if not is_learnt
        ],
    )


def check_folder(output: Path, resume: bool, overwrite: bool) -> None:
    """Refuses an output that is a file, or that is in use without `resume` or `overwrite`."""
    if output.exists() and not output.is_dir():
        raise InputError(f"{output} is a file, and the student needs a folder")
    is_unfinished = journal.path_for(output.resolve()).exists()
    if is_unfinished and not (resume or overwrite):
        raise journal.unfinished(output)
    if any(output.glob("*")) and not (overwrite or is_unfinished):
        raise InputError(f"{output} is not empty; --overwrite writes over it")


def check_enough(n: int, which: str = "") -> None:
    if n < MIN_TEXTS:
        raise InputError(
            f"distilling needs at least {MIN_TEXTS} different texts{which}, got {n}; 2,000 is a "
            "good number"
        )


def _answered(
    teacher: Classifier, given: Any, texts: Sequence[str], answers: Any
) -> dict[str, tuple[str, Floats]]:
    """Gives each different text that has an answer, with the mean of its copies' answers."""
    labels, multi_label = teacher.definition.labels, teacher.definition.multi_label
    check_same_index(given, answers)
    y, missing = read_each_answer(answers, labels, len(texts), multi_label)
    check_not_shown(texts, y, missing, labels)
    rows_of, certain = defaultdict(list), np.eye(len(labels.names))
    for row, text in enumerate(texts):
        if text and row not in missing:
            rows_of[group_of(text)].append(row)
    groups = np.random.default_rng(0).permutation(np.array(list(rows_of), dtype=object))
    return {  # shuffled, as a file may be sorted by its answers
        group: (texts[rows[0]], (y[rows] if multi_label else certain[y[rows]]).mean(0))
        for group, rows in zip(groups, map(rows_of.__getitem__, groups), strict=True)
    }


def _rows(
    unanswered: list[str], answered: list[tuple[str, Floats]], n_labels: int
) -> tuple[list[str], Floats, int]:
    """Gives the texts, their answers or NaN, and how many of the first are held out.

    Answers cost more than the teacher's rows, so up to a fifth of those are held out first.
    """
    n_held = held_out.size_for(len(unanswered) + len(answered))
    n_spared = min(n_held, math.ceil(len(unanswered) / 5))
    open_rows = [(text, np.full(n_labels, np.nan)) for text in unanswered]
    texts, targets = zip(*open_rows[:n_spared], *answered, *open_rows[n_spared:], strict=True)
    return list(texts), np.array(targets), n_held


def _as_shown(texts: list[str]) -> list[str]:
    """Shows all of a record's fields under their names, those in the teacher's template too."""
    whole = [Record.of(t.fields, t.fields) if isinstance(t, Record) else t for t in texts]
    return Layout().learnt_from(whole)[1]


def _decisions(probs: Floats, multi_label: bool) -> Any:
    return probs > 0.5 if multi_label else np.eye(probs.shape[1], dtype=bool)[probs.argmax(1)]


def _compared(teachers: Floats, students: Floats, multi_label: bool) -> tuple[float, float]:
    """Gives the agreement and the distance."""
    is_same = (_decisions(teachers, multi_label) == _decisions(students, multi_label)).all(1)
    gaps = abs(teachers - students)
    return float(is_same.mean()), float(gaps.mean() if multi_label else gaps.sum(1).mean() / 2)


def _speed(classifier: Classifier, texts: list[str], turns: int) -> float:
    some = texts[:_ROWS_TIMED]
    seconds = timeit.repeat(lambda: classifier.classify(some, warn=False), repeat=turns, number=1)
    return len(some) / statistics.median(seconds)

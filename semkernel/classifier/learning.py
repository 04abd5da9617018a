"""`Classifier.fit` from end to end: check what is given, run the model once, and fit."""

import warnings
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from semkernel._utils import splits
from semkernel._utils.arrays import Ints
from semkernel._utils.progress import Progress
from semkernel.calibration.error_bound import checked_bound
from semkernel.calibration.selection import MIN_ROWS
from semkernel.classifier import agreement, choosing, fitting, shares
from semkernel.classifier.answers import check_not_shown, check_same_index, checked_answers
from semkernel.classifier.definition import Definition
from semkernel.classifier.fitted_texts import FittedTexts, trained_on
from semkernel.classifier.fitting import Fit, HeldOut, Rows
from semkernel.classifier.report import FitReport
from semkernel.engine import legibility
from semkernel.engine.core import Engine, Variants
from semkernel.engine.predictions import warn_of_notes
from semkernel.engine.question import Question
from semkernel.errors import InputError, SemkernelWarning
from semkernel.scoring.label_mass import warn_of_low_mass
from semkernel.scoring.recipe import Recipe


class Learnt(NamedTuple):
    """A fitted classifier."""

    definition: Definition
    question: Question
    report: FitReport


@dataclass
class Learner:
    """Fits one classifier, and leaves it as it is. `Classifier.fit` describes the options."""

    engine: Engine
    definition: Definition
    question: Question
    recipes: list[Recipe]  # to choose among; the first is the unfitted one
    progress: Progress | None
    chosen: frozenset[str]  # the digests of the texts that `most_informative` gave

    def from_texts(self, given: Any, class_shares: Any, probe: bool) -> Learnt:
        """Fits without answers, which can only correct the bias toward some labels."""
        definition, texts = self.definition, self._texts(given)
        known = shares.checked_shares(class_shares, definition.labels, definition.multi_label)
        recipe = self.recipes[0] if known is None else self.recipes[0].without_softening()
        # After one prompt alone, the states know no more than the scores do.
        is_open = bool(definition.open_prompt and recipe.open_weight)
        with_hidden = probe and is_open and known is None and definition.suits_a_probe(self.engine)
        found, rows = self._run(texts, [recipe], with_hidden)
        if known is None:
            hidden = None if found.hidden is None else found.hidden[rows]
            correction = shares.without_shares(found.probs[0, rows], hidden)
        else:
            # One prompt's scale differs from model to model, and the vote's hardly does.
            rescale = not (self.question.open_vote or self.engine.classes)
            probs = found.probs[0, rows]
            correction = shares.with_shares(probs, known, definition.multi_label, rescale)
        return self._learnt(Fit(0, correction), found, texts, rows, FitReport(len(rows)))

    def from_answers(
        self, given: Any, answers: Any, probe: bool, check: bool, bound: Any, step: Progress
    ) -> Learnt:
        """Fits a calibrator or a probe to the answers, and measures it on held-out rows.

        `bound` is None, or the error that is allowed and the confidence level.
        """
        labels, multi_label = self.definition.labels, self.definition.multi_label
        texts, bound = self._texts(given), bound and checked_bound(*bound)
        if bound:
            n_chosen = sum(choosing.digest_of(text) in self.chosen for text in texts)
            choosing.check_random(n_chosen, len(texts))
        if check:
            check_same_index(given, answers)
        y, missing = checked_answers(answers, labels, len(texts), multi_label)
        if missing:
            message = f"{len(missing)} of {len(texts)} rows have no answer, and are left out"
            warnings.warn(message, SemkernelWarning, stacklevel=3)
        check_not_shown(texts, y, missing, labels)
        memorised = self._memorised(texts, missing)
        left_out = missing | self.definition.examples_among(texts)
        left_out |= set() if bound else memorised  # a bound also holds for texts that recur
        texts = ["" if row in left_out else text for row, text in enumerate(texts)]
        with_hidden = probe and self.definition.suits_a_probe(self.engine)
        found, scored = self._run(texts, self.recipes, with_hidden)
        rows = Rows(found.probs, y, list(map(splits.group_of, texts)), found.hidden).take(scored)
        if check:
            once_each = np.sort(np.unique(rows.groups, return_index=True)[1])
            agreement.check(found.probs[0], y, scored[once_each], labels.names)

        def half_step(share: float) -> None:
            step(share / 2)

        is_new = ~np.isin(scored, list(memorised))
        if bound:
            fit, held = fitting.with_error_bound(rows, bound[0], bound[1], is_new, half_step)
        else:
            fit, held = fitting.with_answers(rows, half_step), None
        if held is None:
            rows = rows.take(np.flatnonzero(is_new))
            held = fitting.held_out(rows, half_step)
        before, held_y = rows.variants[0, held.rows], rows.y[held.rows]
        if check and not multi_label:
            own = np.unique(np.take(rows.groups, held.rows), return_index=True)[1]
            agreement.check_related(before[own], held.probs[own], held_y[own])
        return self._learnt(fit, found, texts, scored, self._report(rows, held))

    def _texts(self, given: Any) -> list[str]:
        """Reads the texts, and keeps their layout for the fitted classifier."""
        is_fixed = self.engine.classes and self.engine.classes.form  # by its training
        unfitted = self.definition.layout if is_fixed else self.definition.layout_for_a_fit
        self._layout, texts = unfitted.learnt_from(unfitted.texts(given))
        return texts

    def _memorised(self, texts: list[str], missing: set[int]) -> set[int]:
        """Finds the rows that the model was trained on. They tell nothing of new texts."""
        if found := trained_on(self.engine.model_name, texts) - missing:
            message = f"the model has learnt from {len(found):,} of these {len(texts):,} rows"
            if len(texts) - len(found) - len(missing) < MIN_ROWS:
                raise InputError(f"{message}, which tell nothing of new texts; give it others")
            warnings.warn(f"{message}, so the fit rests on the others", SemkernelWarning, 4)
        return found

    def _run(
        self, texts: list[str], recipes: list[Recipe], with_hidden: bool
    ) -> tuple[Variants, Ints]:
        """Gives the model's answers, and the rows that have one."""
        fitting.check_enough(texts)
        all_long = self.question.are_long(texts) if self.question.after_text else None
        question = replace(self.question, answers_cut_texts=True, all_long=all_long)
        found = self.engine.compare(texts, question, recipes, self.progress, with_hidden)
        rows = np.flatnonzero(~np.isnan(found.probs).any((0, 2)))
        scored = [texts[row] for row in rows]
        if (found.fullest.lost > legibility.ILLEGIBLE).any():
            fitting.check_enough(scored, f"it lacks the characters of others, so {legibility.HINT}")
        else:
            fitting.check_enough(scored)
        label_mass = found.fullest.label_mass.tolist()
        warn_of_low_mass(label_mass, self.definition.is_users_prompt, stacklevel=5)
        warn_of_notes(found.fullest.notes, stacklevel=4, unscored="are left out")
        return found, rows

    def _report(self, rows: Rows, held: HeldOut) -> FitReport:
        values, y = self.definition.labels.values, rows.y
        counts = y.sum(0) if y.ndim == 2 else np.bincount(y, minlength=len(values))
        after, before = (
            float(fitting.grade(probs, y[held.rows]).correct.mean())
            for probs in (held.probs, rows.variants[0, held.rows])
        )
        by_label = dict(zip(values, counts.tolist(), strict=True))
        return FitReport(len(y), by_label, after, before, len(held.rows))

    def _learnt(
        self, fit: Fit, found: Variants, texts: list[str], rows: Ints, report: FitReport
    ) -> Learnt:
        """Puts what was fitted into a new definition."""
        question, bound = found.questions[fit.variant], fit.correction.error_bound
        fitted = replace(
            self.definition,
            recipe=question.scorer.recipe,
            correction=fit.correction,
            fitted_columns=list(self._layout.columns or ()) or None,
            max_length=self.engine.max_length,
            fitted_to=self._layout.fitted_to,
            fitted_as_long=question.all_long,
            fitted_texts=FittedTexts.of(texts[row] for row in rows),
        )
        if bound or self.definition.error_bound:  # an earlier one's threshold goes with it
            fitted.min_confidence = bound.min_confidence if bound else None
        return Learnt(fitted, question, report)

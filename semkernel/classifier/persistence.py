"""From a classifier to its saved form, and back to the arguments that rebuild it."""

import dataclasses
import os
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np

from semkernel.calibration import Calibrator
from semkernel.calibration.probe import Probe
from semkernel.classifier import identity
from semkernel.classifier.fitting import Correction
from semkernel.classifier.prompt import Wording
from semkernel.classifier.reader import Reader
from semkernel.classifier.saved import Saved
from semkernel.errors import SemkernelWarning
from semkernel.scoring.recipe import Recipe

if TYPE_CHECKING:
    from semkernel.classifier.core import Classifier

_FIXED_BY_THE_FILE = {"method", "k", "tau", "multi_label"}  # the calibrators were fitted to them
_PASSED_ON = ("labels", "multi_label", "max_length", "prune", "method", "min_confidence")


def describe(classifier: "Classifier") -> Saved:
    reader, correction = classifier.reader, classifier.correction
    open_prompt = None
    if found := reader.open_prompt_for(classifier.recipe):
        open_prompt = {"wording": dataclasses.asdict(found.prompt.wording), "prior": found.prior}
    return Saved(
        model=classifier.model_name,
        labels=reader.words,
        wordings=[dataclasses.asdict(prompt.wording) for prompt in reader.prompts],
        open_prompt=open_prompt,
        multi_label=reader.multi_label,
        max_length=reader.max_length,
        prune=reader.prune,
        method=classifier.method,
        recipe=dataclasses.asdict(classifier.recipe),
        min_confidence=classifier.min_confidence,
        chains=[[step.to_dict() for step in chain] for chain in correction.chains],
        probe=correction.probe.to_dict() if correction.probe else None,
        fitted_on=correction.fitted_on,
        **identity.fingerprint(reader, classifier.recipe)._asdict(),
    )


class Opened:
    """A saved classifier with the caller's overrides, checked before any model loads."""

    def __init__(
        self,
        path: str | os.PathLike[str] | Saved,
        model: Any,
        overrides: dict[str, Any],
        strict: bool,
    ) -> None:
        saved = path if isinstance(path, Saved) else Saved.read(path)
        name = "the saved classifier" if isinstance(path, Saved) else path
        if model is None and saved.model is None:
            raise ValueError(f"{name} was saved from a model without a name: pass model=")
        if fixed := sorted(overrides.keys() & _FIXED_BY_THE_FILE):
            raise ValueError(f"{fixed[0]} is fixed by {name}; fit a new classifier to change it")
        try:
            self.recipe, self.correction = Recipe(**saved.recipe), _correction_of(saved)
            options = _prompt_options([Wording(**each) for each in saved.wordings])
            self._open_prompt = _open_prompt_of(saved)
        except (TypeError, LookupError, ValueError, AttributeError, ZeroDivisionError) as error:
            raise ValueError(f"{name} is damaged: {error!r}") from error
        if self.correction.probe and overrides.get("server") is not None:
            raise ValueError(
                f"{name} holds a probe, which reads hidden states, and a server gives none; run "
                "the model here, or fit again with probe=False (--no-probe)"
            )
        options |= {field: getattr(saved, field) for field in _PASSED_ON}
        self.model = saved.model if model is None else model
        self.options: dict[str, Any] = options | {"k": self.recipe.k} | overrides
        self._saved, self._name, self._strict = saved, name, strict

    def restore(self, reader: Reader) -> None:
        """Raises, or warns, if `reader` has another model, prompt or labels than were saved."""
        if self._open_prompt:
            reader.restore_open_prompt(*self._open_prompt)
        now = identity.fingerprint(reader, self.recipe)
        if difference := identity.difference(self._saved, now):
            if self._strict:
                raise ValueError(f"{self._name} does not fit: {difference}; fit it again")
            warnings.warn(f"{self._name} may not fit: {difference}", SemkernelWarning, stacklevel=4)


def _prompt_options(wordings: list[Wording]) -> dict[str, Any]:
    """The constructor's arguments for these prompts."""
    options = dataclasses.asdict(wordings[0])
    if len(wordings) > 1:
        options["template"] = [each.template for each in wordings]
        options["answer_start"] = [each.answer_start for each in wordings]
    if not any("{question}" in each.template for each in wordings):
        del options["question"]
    return options


def _open_prompt_of(saved: Saved) -> tuple[Wording, list[float]] | None:
    if saved.open_prompt is None:
        return None
    prior = saved.open_prompt["prior"]
    if len(prior) != len(saved.labels) or not all(0 < each < np.inf for each in prior):
        raise ValueError("the open prompt needs a positive prior for each label")
    return Wording(**saved.open_prompt["wording"]), prior


def _correction_of(saved: Saved) -> Correction:
    chains = [[Calibrator.from_dict(step) for step in chain] for chain in saved.chains]
    correction, n_labels = Correction(chains, saved.fitted_on), len(saved.labels)
    # Applied once, so that damage shows now and not at the first text.
    correction.apply(np.full((1, n_labels), 1 / n_labels), saved.multi_label)
    if saved.probe is not None:
        correction.probe = Probe.from_dict(saved.probe, n_labels)
    return correction

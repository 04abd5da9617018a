"""`Classifier.load`: a saved classifier on a model, which must be the one that it knows."""

import os
import warnings
from dataclasses import replace
from typing import Any

from semkernel.classifier import own_labels, saved
from semkernel.classifier.building import question_of, with_responses
from semkernel.classifier.definition import Definition
from semkernel.classifier.fingerprint import Fingerprint
from semkernel.classifier.saved import Saved
from semkernel.engine.core import Engine
from semkernel.engine.question import Question
from semkernel.errors import InputError, SemkernelWarning
from semkernel.models import loading
from semkernel.models.options import MODEL_OPTIONS, ModelOptions, check_options

_FIXED_BY_A_FILE = {"method", "k", "tau", "other", "multi_label"}  # the rest depends on them


def opened(
    path: str | os.PathLike[str] | Saved, model: Any, strict: bool, options: dict[str, Any]
) -> tuple[Engine, Definition, Question]:
    """Loads a saved classifier's model, rebuilds its question, and checks its fingerprint."""
    stored = path if isinstance(path, Saved) else saved.read(path)
    name = "the saved classifier" if isinstance(path, Saved) else path

    def refuse_if(difference: str | None) -> None:
        if difference and strict:
            raise InputError(f"{name} does not fit: {difference}; fit it again")
        if difference:
            warnings.warn(f"{name} may not fit: {difference}", SemkernelWarning, stacklevel=4)

    if model is None and (model := stored.model) is None:
        raise InputError(f"{name} was saved from a model without a name: pass model=")
    if options.get("other") == stored.other:
        options = {key: value for key, value in options.items() if key != "other"}
    if fixed := options.keys() & _FIXED_BY_A_FILE:
        raise InputError(f"{min(fixed)} is fixed by {name}; fit a new classifier to change it")
    if options.get("server") is not None and any(stored.correction.chains):
        stored = replace(stored, correction=replace(stored.correction, probe=None))
    if stored.correction.probe and options.get("server") is not None:
        raise InputError(
            f"{name} holds a probe, which reads hidden states, and a server gives none; run "
            "the model here, or fit again with probe=False (--no-probe)"
        )
    options = options | {"max_length": options.get("max_length") or stored.max_length}
    if options.get("encoder") is None:
        options["encoder"] = stored.encoder
    elif stored.encoder is None:
        raise InputError(f"{name} has no encoder; build a new classifier to add one")
    running = ModelOptions(**{key: options.pop(key) for key in options.keys() & MODEL_OPTIONS})
    check_options("Classifier.load", options, vars(stored))
    definition: Definition = replace(stored, **options)
    if stored.fitted_texts:
        refuse_if(_other_reading(stored, definition, running))
        definition.max_length = running.max_length
        if not strict and definition.columns != stored.columns:
            definition.fitted_columns = None
    if classes := loading.classes_of(model, running):
        if stored.answer_start:
            raise InputError(
                f"{name} was saved with the language model {stored.model!r}, and this one is a "
                "trained classifier; use it by itself, or fit it anew"
            )
        definition = own_labels.settled(definition, classes, running)
    try:
        engine = Engine(model, running, definition.recipe.k, classes)
    except InputError:
        if model == stored.model:  # only now, as the check asks the Hub again
            _check_found(model, running, name)
        raise
    if stored.error_bound and engine.source.max_k < (stored.recipe.k or 0):
        refuse_if(
            f"its error bound was found with the top {stored.recipe.k} tokens, and the server "
            f"gives {engine.source.max_k}; raise that, as with vLLM's --max-logprobs"
        )
    definition = definition.settled(engine)
    question = question_of(definition, engine)
    now = Fingerprint.of(engine, definition, question)
    refuse_if(difference := stored.fingerprint.difference(now, stored.model))
    if difference and definition.responses:  # they are another model's, or another prompt's
        definition = with_responses(definition, engine)
        question = question_of(definition, engine)
    return engine, definition, question


def _check_found(model: str, running: ModelOptions, name: object) -> None:
    """Raises, with a hint, if there is no model under the saved name."""
    try:
        loading.check_exists(model, running.trust_remote_code)
    except InputError as error:
        hint = f"if it has moved, put its folder beside {name}, or give it as the model"
        raise InputError(f"{error}; {hint}") from error


def _other_reading(stored: Saved, now: Definition, running: ModelOptions) -> str | None:
    """Names an option by which texts would be read otherwise than they were for the fit."""
    fitted = stored.fitted_columns or stored.columns
    # The name of a lone column is never shown, so it only says where a string is.
    is_lone = fitted is None and len(now.columns or ()) == 1 and not now.layout.named
    pairs = {
        "columns": (fitted, fitted if is_lone or now.columns == stored.columns else now.columns),
        "max_length": (stored.max_length, running.max_length),
        "prune": (stored.prune, now.prune),
    }
    changed = (f"it was fitted with {n}={a!r}, not {b!r}" for n, (a, b) in pairs.items() if a != b)
    return next(changed, None)

"""A classifier on a text-classification model, which brings its labels and takes no prompt."""

from dataclasses import replace
from typing import Any

import torch

from semkernel.classifier.definition import Definition
from semkernel.engine import wording
from semkernel.engine.classification import BareText, ClassQuestion
from semkernel.engine.core import Engine
from semkernel.errors import InputError
from semkernel.models.classes import Classes, is_nli
from semkernel.models.options import ModelOptions
from semkernel.scoring.recipe import Recipe
from semkernel.scoring.scorer import Scorer
from semkernel.scoring.spellings import ClassSpellings

RECIPE = Recipe(tau=None)  # its labels are its whole vocabulary, so there are no neighbours


def filled_in(
    classes: Classes, labels: Any, other: Any, multi_label: bool
) -> tuple[Any, Any, bool]:
    """Gives `labels`, `other` and `multi_label`, with the model's own for those left out."""
    if multi_label and not classes.multi_label:
        raise InputError("the model gives each text one label, so leave out multi_label")
    labels = classes.labels if labels is None else labels
    return labels, classes.other if other is None else other, classes.multi_label


def settled(known: Definition, classes: Classes, options: ModelOptions) -> Definition:
    """Refuses what only a language model takes, and keeps to the rows that the model knows."""
    classes.numbers_of(known.labels)
    template, question = wording.checked_templates(None, None, known.multi_label)
    is_given = {
        "template": known.template != template,
        "question": known.question != question,
        **{n: getattr(known, n) for n in ("descriptions", "examples", "system", "answer_start")},
        "chat": known.chat,
        "method": known.method != "auto",
        "tau": known.tau is not None,
        "k": known.recipe.k not in (RECIPE.k, Recipe.resolve("auto").k),
        "encoder": options.encoder,
    }
    if name := next(filter(is_given.get, is_given), None):
        raise InputError(
            f"the model is a trained classifier, which reads the text alone: leave out {name}, "
            "or the task file that sets it, or name a language model"
        )
    columns, form = classes.columns_for(known.columns), known.fitted_to or classes.form
    return replace(known, recipe=RECIPE, columns=columns, fitted_to=form)


def question_of(known: Definition, engine: Engine, classes: Classes) -> ClassQuestion:
    """Builds the question for a trained classifier: the bare text in, a logit per label out."""
    prompt = BareText(engine.tokenizer, engine.max_length, is_nli(known.labels.names))
    prompt.check_room("raise max_length")
    spellings = ClassSpellings(known.labels, classes.numbers_of(known.labels))
    return ClassQuestion(
        labels=known.labels.values,
        listed=[[prompt]],
        scorer=Scorer(spellings, torch.empty(0, device="cpu"), RECIPE),
        multi_label=known.multi_label,
        answers_cut_texts=engine.max_length >= (known.max_length or 0),
    )

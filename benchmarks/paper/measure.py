"""Every method that is given nothing, on one pair of a model and a task."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import semkernel as sk
from benchmarks.paper import cache
from benchmarks.paper.peers import ENCODER
from benchmarks.paper.tasks import Task
from semkernel import metrics
from semkernel._utils.arrays import Floats
from semkernel.engine.open_prompt import OpenVote
from semkernel.engine.question import Question
from semkernel.evaluation.methods import GRID_K, GRID_TAU, Candidates, Cell
from semkernel.models.source import Prefill
from semkernel.scoring.recipe import Recipe
from semkernel.scoring.tempered import TemperedVote
from semkernel.scoring.vote_table import vote_table

_MANY_LABELS, _PRUNE_FOR_MANY = 30, 0.01  # or their whole list would take many seconds a row
_ON_THE_WHOLE_LIST = {
    "constrained": Recipe.resolve("constrained"),
    "semantic": Recipe.resolve("semantic"),
    "semantic, tau 0.2": Recipe.resolve("semantic", tau=0.2),
}


def classifier_for(model: Any, task: Task, folder: Path, **options: Any) -> sk.Classifier:
    return cache.classifier(model, task.labels, folder, **options)


def score(model: Any, task: Task, folder: Path) -> Candidates:
    """Gives the probabilities of the reported rows."""
    classifier, texts = classifier_for(model, task, folder), [each.text for each in task.report]
    engine, question = classifier.engine, classifier.question
    grid = {Cell(k, tau): Recipe(k, tau) for k in GRID_K for tau in GRID_TAU}
    whole = (
        replace(question, prune=_PRUNE_FOR_MANY) if len(task.labels) > _MANY_LABELS else question
    )
    listed = engine.compare(texts, whole, [*_ON_THE_WHOLE_LIST.values(), *grid.values()]).probs
    probs = dict(zip(_ON_THE_WHOLE_LIST, listed, strict=False))

    def asked(question: Question) -> Floats:
        return engine.ask(texts, {question: range(len(texts))})[question].probs

    votes = _votes_by_table(classifier)
    probs["auto"] = asked(question)
    with_encoder = classifier_for(model, task, folder, encoder=ENCODER)
    probs["auto, encoder"] = with_encoder.classify(texts, warn=False).probs
    # A shortlist is the neighbours' work too, so without them every label is listed.
    own_only = replace(question, open_vote=votes["own tokens"])
    if question.shortlist:
        prompts, spellings = question.as_given
        scorer = engine.scorer(spellings, classifier.recipe)
        own_only = replace(own_only, listed=prompts, scorer=scorer, shortlist=None)
    probs["auto, no neighbours"] = asked(own_only)
    ids = [question.open_prompt.encode(text).ids for text in texts]
    batches = engine.source.evidence(Prefill(ids, [question.no_spellings] * len(ids)))
    log_probs = torch.cat([each.evidence.normalised().logits for each in batches])
    for name, vote in votes.items():
        weighted = vote.opinion(vote.vote.of_logits(log_probs)).weighted
        probs[f"the vote alone, {name}"] = (weighted / weighted.sum(1, keepdim=True)).numpy()

    # A text that the model cannot read gets even probabilities, from every method.
    even = 1 / len(task.labels)
    probs = {method: np.nan_to_num(each, nan=even) for method, each in probs.items()}
    cells = dict(zip(grid, np.nan_to_num(listed[-len(grid) :], nan=even), strict=True))
    return Candidates(np.arange(len(texts)), task.answers(task.report), probs, cells)


def _votes_by_table(classifier: sk.Classifier) -> dict[str, OpenVote]:
    """Gives the open prompt's vote with the whole table, and with each part of it."""
    recipe, responses = classifier.recipe, classifier.definition.responses
    spellings, source = classifier.question.as_given.spellings, classifier.engine.source
    whole, by_responses = (
        vote_table(source.output_embeddings(), spellings, responses, tau, None)
        for tau in (recipe.tau, 2)  # no cosine reaches that
    )
    own = torch.zeros_like(whole)
    for label, tokens in enumerate(spellings.own_tokens):
        own[tokens, label] = 1
    tables = {
        "whole table": whole,
        "cosines": (whole - by_responses).clamp(min=0),
        "responses": by_responses + own,
        "own tokens": own,
    }
    return {
        name: OpenVote(TemperedVote(x, recipe, source.max_k, "auto"), responses, recipe.open_weight)
        for name, x in tables.items()
    }


def figures(probs: Any, y: Any) -> dict[str, float]:
    measures = metrics.brier, metrics.nll, metrics.ece, metrics.accuracy, metrics.macro_f1
    found = {measure.__name__: measure(probs, y) for measure in (*measures, metrics.auroc)}
    return found | {"noise_floor": metrics.noise_floor(probs)}

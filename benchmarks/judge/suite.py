"""JevBench's requests, each answered once and kept on disk, and its cases' true answers."""

import functools
import json
import warnings
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jevbench
from jevbench.datagen.domains import DOMAINS
from jevbench.datagen.sample import plan_domain
from jevbench.suites import load_suite

from benchmarks.judge.letters import Letters
from semkernel import Judge
from semkernel.classifier.fitted_texts import plain_digest
from semkernel.engine.system_one import Answer, TypedQuestion

SUITE = "jevbench-mini"
METHODS = {"judge": Judge, "letters": Letters}
# The judge's prompts and settings were chosen on cases of the first.
TUNED_ON, HELD_OUT = sorted(DOMAINS)[::2], sorted(DOMAINS)[1::2]

Ask = Callable[[str, dict[str, Any]], Answer]  # a state, and one question


def coherence(ask: Ask, domains: list[str]) -> jevbench.Report:
    def model(state: str, questions: dict[str, Any]) -> dict[str, Answer]:
        return {key: ask(state, question) for key, question in questions.items()}

    return jevbench.evaluate(jevbench.from_callable(model), SUITE, domains=domains, cache=None)


def uniform(state: str, question: dict[str, Any]) -> Answer:
    n_options = len((read := TypedQuestion.of(question)).options)
    return read.answer([1 / n_options] * n_options)


def answered(model: str, method: str, domains: list[str], cache: Path) -> Ask:
    """The suite's plan is fixed, so a dry run tells every question about each state."""
    asked: dict[str, dict[str, Any]] = defaultdict(dict)

    def note(state: str, question: dict[str, Any]) -> Answer:
        asked[state][json.dumps(question)] = question
        return uniform(state, question)

    coherence(note, domains)
    judge = functools.cache(lambda: METHODS[method](model, dtype="bfloat16"))
    (folder := cache / Path(model).name / method).mkdir(parents=True, exist_ok=True)
    answers = {}
    for number, (state, questions) in enumerate(asked.items()):
        if not (path := folder / f"{plain_digest(state)}.json").exists():
            print(method, number, "of", len(asked), flush=True)
            with warnings.catch_warnings(action="ignore"):
                path.with_suffix(".part").write_text(json.dumps(judge().ask(state, questions)))
            path.with_suffix(".part").replace(path)
        answers[state] = json.loads(path.read_text())
    return lambda state, question: answers[state][json.dumps(question)]


@functools.cache
def with_truth(domain: str) -> list[tuple[str, dict[str, Any], Any]]:
    """States, questions and answers. The cases were written from facts that a seed gives again."""
    plans = {plan["id"]: plan for plan in plan_domain(DOMAINS[domain], 45, seed=1)}
    found = []
    for case in load_suite(SUITE).select([domain]):
        plan = plans[case.id]
        assert plan["questions"] == case.questions, f"{case.id} was made from another plan"
        known = {key: truth for key, truth in plan["gold"].items() if truth != "unknown"}
        found += [(case.state, case.questions[key], truth) for key, truth in known.items()]
    return found

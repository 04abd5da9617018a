"""What `classify` asks of each text, and the columns that the answers fill."""

import functools
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

from semkernel._utils.progress import Progress
from semkernel.cli import display
from semkernel.cli.display import Cells
from semkernel.engine.system_one import Questions, TypedQuestion, checked_questions
from semkernel.errors import InputError
from semkernel.scoring.labels import name_of


class Labeller(ABC):
    """Gives each text its cells. The model loads at first use, so a Ray worker can be sent one.

    Attributes:
        columns: the cells' names and types. The last is the row's note.
    """

    columns: dict[str, type]

    def __init__(self, load: Callable[[], Any]) -> None:
        self._load = load

    @functools.cached_property
    def loaded(self) -> Any:
        """The `Classifier` or the `Judge`."""
        return self._load()

    @abstractmethod
    def prompts(self, text: str) -> list[str]: ...

    @abstractmethod
    def cells(self, texts: Sequence[str], progress: Progress | None = None) -> list[Cells]: ...

    @abstractmethod
    def show(self, rows: display.Rows) -> None: ...


class ByLabels(Labeller):
    """Adds a prediction, and a probability for each label."""

    def __init__(self, load: Callable[[], Any], names: list[str]) -> None:
        from semkernel.engine.predictions import result_columns

        super().__init__(load)
        self.columns, self._names = result_columns(names), names

    def prompts(self, text: str) -> list[str]:
        return self.loaded.prompts(text)

    def cells(self, texts: Sequence[str], progress: Progress | None = None) -> list[Cells]:
        return self.loaded.classify(texts, progress=progress, warn=False).records()

    def show(self, rows: display.Rows) -> None:
        display.show_labels(rows, self._names)


class ByQuestions(Labeller):
    """Adds each typed question's answer, and then the lowest label mass and every note."""

    def __init__(self, load: Callable[[], Any], questions: Questions) -> None:
        super().__init__(load)
        self._given, self._typed = questions, checked_questions(questions)
        columns = [*chain(*map(_columns_of, self._typed, self._typed.values()))]
        columns += [("label_mass", float), ("prediction_note", str)]
        name, count = Counter(name for name, _ in columns).most_common(1)[0]
        if count > 1:
            raise InputError(f"two columns would be called {name!r}; rename a question")
        self.columns = dict(columns)

    def prompts(self, text: str) -> list[str]:
        return [self.loaded.prompt(text, question) for question in self._given.values()]

    def cells(self, texts: Sequence[str], progress: Progress | None = None) -> list[Cells]:
        from semkernel.engine.predictions import as_cell

        results = self.loaded.classify(texts, self._given, progress=progress).values()
        by_question = (zip(r.probs.tolist(), r.label_mass, r.notes, strict=True) for r in results)
        rows = []
        for found in zip(*by_question, strict=True):
            probs, masses, notes = zip(*found, strict=True)
            figures = [*chain(*map(_figures_of, self._typed.values(), probs)), min(masses)]
            note = ", ".join(dict.fromkeys(chain(*notes))) or None
            rows.append([*(x if isinstance(x, str) else as_cell(x) for x in figures), note])
        return rows

    def show(self, rows: display.Rows) -> None:
        display.show_answers(rows, list(self.columns), list(self._given))


def _columns_of(key: str, question: TypedQuestion) -> list[tuple[str, type]]:
    if question.type == "noul":
        return [(key, float)]
    figures = ["confidence", *(f"p_{name_of(label)}" for label in question.labels)]
    answer = key, str if question.type == "choice" else float
    return [answer, *((f"{key}_{figure}", float) for figure in figures)]


def _figures_of(question: TypedQuestion, probs: list[float]) -> list[Any]:
    if question.type == "noul":
        return probs[1:]
    if math.isnan(probs[0]):
        return [math.nan] * (2 + len(probs))
    answer = question.answer(probs)
    return [answer[question.type], answer["confidence"], *probs]

"""Typed questions about a state, whose options may differ in each call."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from semkernel._utils.progress import Progress
from semkernel.engine.core import Engine
from semkernel.engine.predictions import Note, Predictions, warn_of_notes
from semkernel.engine.question_cache import WITH_VOTE, QuestionCache, as_state
from semkernel.engine.records import index_of, rows_of
from semkernel.engine.system_one import Answer, Questions, TypedQuestion, checked_questions
from semkernel.engine.wording import checked_system
from semkernel.errors import InputError
from semkernel.models.options import ModelOptions, check_options, lists_model_options
from semkernel.scoring.label_mass import warn_of_low_mass


class Judge:
    """Answers yes or no, a choice or a score, in the shapes of the System One format.

    A question is a mapping with `type`, `instructions` and `criteria`. The criteria of a `"choice"`
    map each option to its meaning or to None, those of a `"score"` list its levels from the lowest,
    and a `"noul"` needs none. No answer depends on the other questions.

    Args:
        model: a name on the Hub, a folder, or a loaded model.
        debias: take off what the model answers about an empty state, which costs as much as the
            question itself. It is kept for a model given by name, and else asked in each call.
        system, chat, tokenizer, encoder, max_length, backend, device, dtype: as for `Classifier`.
        batch_size, trust_remote_code, server, server_model, timeout: as for `Classifier`.

    Raises:
        TypeError: an argument has the wrong type.
        ValueError: an option is out of range, or the model cannot be loaded or does not generate
            text.
        ServerError: the server cannot be reached, or runs another model.

    Examples:
        >>> import semkernel as sk
        >>> judge = sk.Judge("google/flan-t5-small")
        >>> liked = {"type": "noul", "instructions": "Did the writer like the film?"}
        >>> judge.ask("A wonderful film.", {"liked": liked})["liked"]["noul"] > 0.5
        True
        >>> tone = {"type": "choice", "instructions": "What is the sentiment?"}
        >>> asked = {"tone": tone | {"criteria": ["positive", "negative"]}}
        >>> [each["tone"]["choice"] for each in judge.ask_batch(["I loved it.", "Awful."], asked)]
        ['positive', 'negative']
        >>> judge.classify(["I loved it.", ""], asked)["tone"].prediction.tolist()
        ['positive', None]
    """

    @lists_model_options
    def __init__(
        self,
        model: Any,
        *,
        debias: bool = True,
        system: str | None = None,
        chat: bool | None = None,
        **options: Any,
    ) -> None:
        check_options("Judge", options)
        system = checked_system(system)
        self.engine = Engine(model, ModelOptions(**options), WITH_VOTE.k)
        self._questions = QuestionCache(self.engine, debias, system, chat)

    def ask(self, state: Any, questions: Questions) -> dict[Any, Answer]:
        """Answer questions about one state. It warns of low label mass, and if the state was cut.

        Args:
            state: a text; a mapping, whose fields are shown under their names; or other JSON. An
                empty one is shown as "N/A".
            questions: each under a name of your choice, which the model never sees.

        Returns:
            Under each name, the `type` and: for a noul, `noul`, the probability of yes; for a
            choice, `choice`, `probabilities` and `confidence`; for a score, `score`, the expected
            level from 0, `probabilities`, `legend` and `confidence`.

        Raises:
            TypeError: `state` is a table, which `ask_batch` takes.
            ValueError: a question is malformed or leaves no room for the state, or the model has
                no tokens for most of either.
            ServerError: a server gives no usable answer.
        """
        if hasattr(state, "columns"):
            raise TypeError("give a table of states to ask_batch")
        return self._answers([as_state(state)], [checked_questions(questions)])[0]

    def ask_batch(
        self, states: Any, questions: Questions | Sequence[Questions]
    ) -> list[dict[Any, Answer]]:
        """Answer questions about several states, as `ask` does.

        Args:
            states: N states, or a DataFrame.
            questions: the same for all of them, or a list with each state's own.

        Returns:
            What `ask` gives for each.

        Raises:
            TypeError: `states` is one text or one mapping.
            ValueError: a question is malformed, or the two lists differ in length.
            ServerError: a server gives no usable answer.
        """
        texts = list(map(as_state, rows_of(states)))
        if not isinstance(questions, list | tuple):
            return self._answers(texts, [checked_questions(questions)] * len(texts))  # type: ignore[arg-type]
        if len(questions) != len(texts):
            raise InputError(
                f"there are {len(texts)} states but {len(questions)} sets of questions"
            )
        return self._answers(texts, list(map(checked_questions, questions)))

    def classify(
        self, states: Any, questions: Questions, *, progress: Progress | None = None
    ) -> dict[Any, Predictions]:
        """Answer by question, with notes in place of warnings. An empty state is only noted.

        Args:
            states: N states, or a DataFrame.
            questions: as for `ask`.
            progress: called now and then with the number of further states that are done.

        Returns:
            Under each name, `Predictions` for N rows. Their labels are False and True, a choice's
            options, or a score's levels from 0.

        Raises:
            TypeError: `states` is one text or one mapping.
            ValueError: a question is malformed, or leaves no room for a state.
            ServerError: a server is down or busy, or gives no answer about the empty state.
        """
        asked, texts = checked_questions(questions), list(map(as_state, rows_of(states)))
        ready = self._questions.prepared(asked.values())
        found = self.engine.ask(texts, dict.fromkeys(ready.values(), range(len(texts))), progress)
        return {
            key: replace(found[ready[typed]], labels=typed.labels, index=index_of(states))
            for key, typed in asked.items()
        }

    def prompt(self, state: Any, question: Mapping[str, Any]) -> str:
        """Show the prompt that lists a question's options. For a shortlist, this runs the model.

        Args:
            state: as for `ask`.
            question: one question, without a name.

        Returns:
            The prompt, with the chat template applied and the state cut to fit.

        Raises:
            ValueError: the question is malformed, or leaves no room for the state.
        """
        return self._questions.prompt(as_state(state), TypedQuestion.of(question))

    def __repr__(self) -> str:
        return f"Judge({self.engine.model_name!r})"

    def _answers(
        self, states: list[str], questions: list[dict[Any, TypedQuestion]]
    ) -> list[dict[Any, Answer]]:
        """Answers each state's own questions, and warns of what `classify` would note."""
        pairs = zip(states, questions, strict=True)
        found = iter(self._questions.outcomes([(s, t) for s, own in pairs for t in own.values()]))
        answers: list[dict[Any, Answer]] = [{} for _ in states]
        notes: list[set[Note]] = [set() for _ in states]
        masses: dict[Any, Any] = defaultdict(lambda: np.full(len(states), np.nan))
        for row, asked in enumerate(questions):
            for key, typed in asked.items():
                (outcome := next(found)).check(
                    f"question {key!r} has no answer for state {row}",
                    "; `classify` notes such states, and answers the others",
                )
                answers[row][key] = typed.answer(outcome.probs)
                masses[key][row] = outcome.label_mass
                notes[row].update(outcome.notes)
        for key, label_mass in masses.items():
            warn_of_low_mass(
                label_mass, is_users_prompt=False, stacklevel=4, of=f"question {key!r}, "
            )
        warn_of_notes(notes, stacklevel=3)
        return answers

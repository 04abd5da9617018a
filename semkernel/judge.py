"""Typed questions about a state, whose options may differ in each call."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from semkernel.calibration import PriorCorrection
from semkernel.engine import chat as chat_template
from semkernel.engine import legibility, open_prompt
from semkernel.engine.core import Engine
from semkernel.engine.correction import Correction
from semkernel.engine.predictions import Note, Predictions, warn_of_notes
from semkernel.engine.prompt import Prompt
from semkernel.engine.question import Question
from semkernel.engine.reading import Progress
from semkernel.engine.records import Record, as_row, as_text, index_of, rows_of
from semkernel.engine.shortlist import MOST_LISTED, Shortlist
from semkernel.engine.system_one import Answer, Questions, TypedQuestion, Worded, checked_questions
from semkernel.engine.wording import Wording, checked_system
from semkernel.errors import InputError, ServerError
from semkernel.models import responses
from semkernel.models.options import ModelOptions, lists_model_options
from semkernel.scoring.label_mass import warn_of_low_mass
from semkernel.scoring.recipe import Recipe
from semkernel.scoring.spellings import Spellings

_TEMPLATE = "Text: {text}\n\n{label}"  # the question takes a label's place, which is never cut
_LISTED_ONLY, _WITH_VOTE = Recipe.resolve("constrained"), Recipe.resolve("auto", asks_openly=True)
_LONGEST_PATH = 48  # tokens, at a pass each. Longer options get letters.
# Contextual calibration (Zhao et al., 2021), at the strength that docs/judge.md explains.
_NO_STATE, _PRIOR_WEIGHT, _LOWEST_PRIOR = "N/A", 0.5, np.exp(-12)
_SCORE_TEMPERATURE = 2.0  # levels shade into each other, and models pick one all too surely
_QUESTIONS_KEPT = 256  # a choice holds a table of some megabytes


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

    Example:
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
        self._debias, system = debias, checked_system(system)
        self.engine = engine = Engine(model, ModelOptions(**options), _WITH_VOTE.k)
        legibility.check_legible(engine.tokenizer, "system message", [system or ""])
        chat = chat_template.is_used(chat, engine.tokenizer)
        lead = chat_template.lead_to_answer(engine.tokenizer, system) if chat else ""
        wording = Wording(_TEMPLATE, "Answer:", chat, lead, system)
        is_encoder_decoder = engine.source.config.is_encoder_decoder
        self._prompts = {
            start: Prompt(
                wording._replace(answer_start=start),
                engine.tokenizer,
                is_encoder_decoder,
                engine.max_length,
            )
            for start in ("Answer:", "Keyword:")
        }
        self._cache: dict[TypedQuestion, Question] = {}
        self._question(TypedQuestion.of({"type": "noul"}))  # a model that cannot answer fails now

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
        return self._answers([_as_state(state)], [checked_questions(questions)])[0]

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
        texts = list(map(_as_state, rows_of(states)))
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
        asked, texts = checked_questions(questions), list(map(_as_state, rows_of(states)))
        ready = self._questions(asked.values())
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
        typed, text = TypedQuestion.of(question), _as_state(state) or _NO_STATE
        asked = self.engine.asked(text, self._cache.get(typed) or self._question(typed))
        return asked[0].prompt.encode(text).string

    def __repr__(self) -> str:
        return f"Judge({self.engine.model_name!r})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cache": {}}  # each question would bring a copy of the head

    def _answers(
        self, states: list[str], questions: list[dict[Any, TypedQuestion]]
    ) -> list[dict[Any, Answer]]:
        """Answers each state's own questions, and warns of what `classify` would note."""
        cells: dict[tuple[int, TypedQuestion], Any] = {}
        for pairs in _in_parts(questions):
            ready = self._questions(pairs)
            first, last = min(rows[0] for rows in pairs.values()), max(map(max, pairs.values()))
            texts = [state or _NO_STATE for state in states[first : last + 1]]
            asked_now = {ready[t]: [row - first for row in rows] for t, rows in pairs.items()}
            results = self.engine.ask(texts, asked_now)
            for typed, rows in pairs.items():
                found = results[ready[typed]]
                columns = zip(found.probs.tolist(), found.label_mass, found.notes, strict=True)
                cells |= zip(((row, typed) for row in rows), columns, strict=True)

        answers: list[dict[Any, Answer]] = [{} for _ in states]
        notes: list[set[Note]] = [set() for _ in states]
        masses: dict[Any, Any] = defaultdict(lambda: np.full(len(states), np.nan))
        for row, asked in enumerate(questions):
            for key, typed in asked.items():
                probs, masses[key][row], noted = cells[row, typed]
                if np.isnan(probs[0]):  # the format has no answer without numbers
                    error = ServerError if Note.FAILED in noted else InputError
                    hint = f" ({legibility.HINT})" * (Note.ILLEGIBLE in noted)
                    raise error(
                        f"question {key!r} has no answer for state {row}: {noted[0]}{hint}; "
                        "`classify` notes such states, and answers the others"
                    )
                answers[row][key] = typed.answer(probs)
                notes[row].update(noted)
        for key, label_mass in masses.items():
            warn_of_low_mass(label_mass, stacklevel=4, of=f"question {key!r}, ")
        warn_of_notes(notes, stacklevel=3)
        return answers

    def _questions(self, asked: Iterable[TypedQuestion]) -> dict[TypedQuestion, Question]:
        """Prepares questions with their biases, or finds them in the cache."""
        distinct, cache = dict.fromkeys(asked), self._cache
        new = {typed: self._question(typed) for typed in distinct if typed not in cache}
        # Of nothing, no is the right answer, and shows no bias. A shortlist differs for each state.
        listed = {
            typed: Question(question.labels, question.listed, question.scorer)
            for typed, question in new.items()
            if self._debias and not (typed.is_yes_or_no or question.shortlist)
            if len(typed.options) > 1
        }
        pairs = dict.fromkeys(listed.values(), range(1))
        priors = self.engine.ask([_NO_STATE], pairs, keeps_prefixes=False)
        for typed, question in listed.items():
            new[typed] = replace(new[typed], listed_bias=_bias(priors[question]))
        ready = {typed: new.get(typed) or cache[typed] for typed in distinct}
        if self.engine.source.is_fixed:
            kept = self._cache if len(self._cache) < _QUESTIONS_KEPT else {}
            self._cache = kept | ready
        return ready

    def _question(self, typed: TypedQuestion) -> Question:
        """Builds the engine's question, as yet without its bias."""
        engine = self.engine
        legibility.check_legible(engine.tokenizer, "instructions", [typed.instructions])
        legibility.check_legible(engine.tokenizer, "option", map(str, typed.options))
        worded, spellings = self._word(typed)
        prompt = self._prompts["Answer:"].about(worded.text, engine.room_before(spellings))
        question = Question(typed.labels, [[prompt]], engine.scorer(spellings, _LISTED_ONLY))
        if typed.type == "score" and len(typed.options) > 1 and not typed.is_yes_or_no:
            softer = PriorCorrection(temperature=_SCORE_TEMPERATURE)
            even = np.full((1, len(typed.options)), 1 / len(typed.options))
            question = replace(question, correction=Correction([[softer.fit(even)]]))
        if worded.is_in_own_words and any(texts := typed.texts_of_choices()):
            question = self._with_vote(question, typed, texts)
        for each in question.prompts():
            each.check_room(f"use shorter instructions or options than {worded.text[:60]!r}")
        return question

    def _with_vote(
        self, question: Question, typed: TypedQuestion, texts: list[list[str]]
    ) -> Question:
        """Adds the open prompt, any encoder, and for many options a shortlist."""
        engine, spellings, shortlist = self.engine, question.scorer.spellings, None
        request, start = open_prompt.request_for(spellings)
        prompt = self._prompts[start].about(typed.followed_by([request]))
        prompt.check_room("use shorter instructions")
        found = responses.ask(engine.source, spellings, lambda t: prompt.encode(t).ids, texts)
        if len(texts) > MOST_LISTED:
            listing = functools.partial(_listing, question.listed[0][0], typed)
            shortlist = Shortlist(list(map(str, typed.options)), listing, None)
            scorer = engine.scorer(spellings.verbatim(), _LISTED_ONLY)
            question = replace(question, listed=[[shortlist.prompt]], scorer=scorer)
        return replace(
            question,
            open_prompt=prompt,
            open_vote=engine.open_vote(spellings, _WITH_VOTE, found),
            similarity=engine.similarity(texts),
            shortlist=shortlist,
        )

    def _word(self, typed: TypedQuestion) -> tuple[Worded, Spellings]:
        """Asks for the options' own words, or for letters if the model cannot spell those apart."""
        if worded := typed.in_own_words():
            with contextlib.suppress(InputError):
                if (spellings := self.engine.spell(worded.words)).longest <= _LONGEST_PATH:
                    return worded, spellings
        worded = typed.in_letters()
        return worded, self.engine.spell(worded.words)


def _in_parts(
    questions: list[dict[Any, TypedQuestion]],
) -> Iterator[dict[TypedQuestion, list[int]]]:
    """Pairs questions with their states' rows, so many at a time that their tables fit memory."""
    pairs: dict[TypedQuestion, list[int]] = defaultdict(list)
    for row, asked in enumerate(questions):
        own = dict.fromkeys(asked.values())
        if len(pairs) >= _QUESTIONS_KEPT and not own.keys() <= pairs.keys():
            yield pairs
            pairs = defaultdict(list)
        for typed in own:
            pairs[typed].append(row)
    if pairs:
        yield pairs


def _listing(prompt: Prompt, typed: TypedQuestion, places: Sequence[int]) -> Prompt:
    return prompt.about(typed.listing([typed.options[place] for place in places]))


def _bias(no_state: Predictions) -> Tensor:
    """Gives what the model favours when there is no state."""
    if no_state.failed[0]:
        raise ServerError(f"no answer about the state {_NO_STATE!r}; try debias=False")
    return _PRIOR_WEIGHT * torch.from_numpy(np.fmax(no_state.probs[0], _LOWEST_PRIOR)).log().float()


def _as_state(given: Any) -> str:
    """Turns a state into a text, or a record of its fields."""
    if isinstance(given := as_row(given), Record):
        return given
    if not isinstance(given, Mapping):
        return as_text(given)
    fields = {str(name): value for name, value in given.items()}
    record = Record.of(fields, fields)
    # A lone field's name, too, may be what a question asks about.
    is_unnamed = record and len(fields) == 1 and "text" not in fields
    return f"{next(iter(fields))}: {record}" if is_unnamed else record

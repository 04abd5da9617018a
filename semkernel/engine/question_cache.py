"""Turning typed questions into the engine's, which are kept for when they are asked again."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from semkernel._utils.progress import Progress
from semkernel.calibration import PriorCorrection
from semkernel.engine import chat as chat_template
from semkernel.engine import legibility, open_prompt
from semkernel.engine.core import Engine
from semkernel.engine.correction import Correction
from semkernel.engine.predictions import Note, Predictions
from semkernel.engine.prompt import Prompt
from semkernel.engine.question import Question
from semkernel.engine.records import Record, as_row, as_text
from semkernel.engine.shortlist import MOST_LISTED, Shortlist
from semkernel.engine.system_one import TypedQuestion, Worded
from semkernel.engine.wording import Wording
from semkernel.errors import InputError, ServerError
from semkernel.models import responses
from semkernel.scoring.recipe import Recipe
from semkernel.scoring.spellings import Spellings

Pair = tuple[str, TypedQuestion]  # a state, and a question about it

_TEMPLATE = "Text: {text}\n\n{label}"  # the question takes a label's place, which is never cut
_LISTED_ONLY, WITH_VOTE = Recipe.resolve("constrained"), Recipe.resolve("auto", asks_openly=True)
_LONGEST_PATH = 48  # tokens, at a pass each. Longer options get letters.
# Contextual calibration (Zhao et al., 2021), at the strength that docs/judge.md explains.
_NO_STATE, _PRIOR_WEIGHT, _LOWEST_PRIOR = "N/A", 0.5, np.exp(-12)
_SCORE_TEMPERATURE = 2.0  # levels shade into each other, and models pick one all too surely
_OPTIONS_KEPT = 2048  # over all questions. A choice holds a weight for each option and token.


class Outcome(NamedTuple):
    """The result for one `Pair`. `Predictions` has the meanings."""

    probs: list[float]
    label_mass: float
    notes: list[Note]
    n_tokens: int

    def check(self, what: str, advice: str = "") -> None:
        """Raises if there are no probabilities, as the format has no answer without them."""
        if np.isnan(self.probs[0]):
            error = ServerError if Note.FAILED in self.notes else InputError
            hint = f" ({legibility.HINT})" * (Note.ILLEGIBLE in self.notes)
            raise error(f"{what}: {self.notes[0]}{hint}{advice}")


class QuestionCache:
    """Asks one engine typed questions, for `Judge` and the endpoint. `Judge` has the options."""

    def __init__(
        self, engine: Engine, debias: bool = True, system: str | None = None, chat: Any = None
    ) -> None:
        self.engine, self._debias = engine, debias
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

    def outcomes(self, pairs: Sequence[Pair], progress: Progress | None = None) -> list[Outcome]:
        """Answers each pair. Pairs share batches, and a state is read once for its questions."""
        found: dict[int, Outcome] = {}
        for start, part in _in_parts(pairs):
            rows_of = defaultdict(list)
            for row, (_, typed) in enumerate(part):
                rows_of[typed].append(row)
            ready, texts = self.prepared(rows_of), [state or _NO_STATE for state, _ in part]
            results = self.engine.ask(texts, {ready[t]: rows_of[t] for t in ready}, progress)
            for typed, rows in rows_of.items():
                each = results[ready[typed]]
                columns = each.probs.tolist(), each.label_mass, each.notes, each.n_tokens.tolist()
                found |= zip((start + row for row in rows), map(Outcome, *columns), strict=True)
        return [found[row] for row in range(len(pairs))]

    def prompt(self, state: str, typed: TypedQuestion) -> str:
        """Gives the prompt that lists a question's options, as the model gets it for a state."""
        text = state or _NO_STATE
        asked = self.engine.asked(text, self._cache.get(typed) or self._question(typed))
        return asked[0].prompt.encode(text).string

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cache": {}}  # each question would bring a copy of the head

    def prepared(self, asked: Iterable[TypedQuestion]) -> dict[TypedQuestion, Question]:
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
            kept = self._cache if _n_options(self._cache) < _OPTIONS_KEPT else {}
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
            open_vote=engine.open_vote(spellings, WITH_VOTE, found),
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


def as_state(given: Any) -> str:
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


def _n_options(questions: Iterable[TypedQuestion]) -> int:
    return sum(len(each.options) for each in questions)


def _in_parts(pairs: Sequence[Pair]) -> Iterator[tuple[int, Sequence[Pair]]]:
    """Divides the pairs, so that each part's tables fit memory. Gives each with its start."""
    start, n_options = 0, 0
    asked: set[TypedQuestion] = set()
    for row, (_, typed) in enumerate(pairs):
        if typed not in asked:
            if n_options >= _OPTIONS_KEPT:
                yield start, pairs[start:row]
                start, n_options, asked = row, 0, set()
            asked.add(typed)
            n_options += len(typed.options)
    if pairs:
        yield start, pairs[start:]


def _listing(prompt: Prompt, typed: TypedQuestion, places: Sequence[int]) -> Prompt:
    return prompt.about(typed.listing([typed.options[place] for place in places]))


def _bias(no_state: Predictions) -> Tensor:
    """Gives what the model favours when there is no state."""
    if no_state.failed[0]:
        raise ServerError(f"no answer about the state {_NO_STATE!r}; try debias=False")
    return _PRIOR_WEIGHT * torch.from_numpy(np.fmax(no_state.probs[0], _LOWEST_PRIOR)).log().float()

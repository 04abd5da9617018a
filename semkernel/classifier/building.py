"""From a settled definition and its model to the question that the engine asks."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from semkernel.classifier import own_labels
from semkernel.classifier.definition import Definition
from semkernel.engine import open_prompt, wording
from semkernel.engine.core import Engine
from semkernel.engine.open_prompt import OpenWording
from semkernel.engine.prompt import Prompt
from semkernel.engine.question import AsGiven, Question
from semkernel.engine.shortlist import LENGTH, MOST_LISTED, Shortlist
from semkernel.models import responses
from semkernel.scoring.label_texts import UNRELATED
from semkernel.scoring.spellings import Spellings
from semkernel.scoring.vote_table import Responses


def with_responses(known: Definition, engine: Engine) -> Definition:
    """Lets the model choose the open prompt, and asks it about the labels' texts."""
    if not known.recipe.is_tempered:
        return known
    spellings = known.spell(engine)
    if not known.recipe.open_weight:
        texts = None if known.multi_label else known.label_texts
        return replace(known, responses=responses.for_any_prompt(engine.source, spellings, texts))
    build = functools.partial(_prompt, known, engine, spellings)
    if known.question == wording.DEFAULT_QUESTION:
        worded = open_prompt.choose(engine.source, spellings, build)
    else:
        request, start = open_prompt.request_for(spellings)
        worded = OpenWording(f"{{question}} {request}\n\nText: {{text}}", start)
    prompt, unrelated = build(worded.template, worded.answer_start), UNRELATED * bool(known.other)
    found = responses.ask(
        engine.source, spellings, lambda t: prompt.encode(t).ids, known.label_texts, unrelated
    )
    return replace(known, open_prompt=worded, responses=found)


def question_of(known: Definition, engine: Engine) -> Question:
    """Builds the prompts, the scorer and any vote that a definition describes."""
    if engine.classes:
        return own_labels.question_of(known, engine, engine.classes)
    spellings, shown = known.spell(engine), known.shown_labels
    build = functools.partial(_prompt, known, engine, spellings)
    prompts = [build(*each) for each in zip(known.template, known.answer_start or (), strict=True)]
    worded = known.open_prompt
    question = Question(
        labels=known.labels.values,
        listed=[[p.about(x) for p in prompts] for x in shown] if known.multi_label else [prompts],
        scorer=engine.scorer(spellings, known.recipe, known.responses),
        open_prompt=build(worded.template, worded.answer_start) if worded else None,
        open_prior=known.open_prior,
        similarity=engine.similarity(known.label_texts),
        other=None if known.other is None else known.labels.names.index(known.other),
        multi_label=known.multi_label,
        prune=known.prune,
        answers_cut_texts=engine.max_length >= (known.max_length or 0),
    )
    if worded and known.responses:
        question = _with_vote(known, engine, question, worded, known.responses)
    for prompt in question.prompts(shown.index(max(shown, key=len))):
        prompt.check_room("use fewer labels or examples")
    return question


def _with_vote(
    known: Definition, engine: Engine, question: Question, worded: OpenWording, found: Responses
) -> Question:
    """Adds the open prompt's vote, and words the listed prompt to go with it."""
    given, usual = question.scorer.spellings, known.template[0]
    spellings = _as_listed(known, given)
    shown, [start, *_] = known.shown(spellings.words), known.answer_start or [""]
    build = functools.partial(_prompt, known, engine, spellings, start=start)
    question = replace(
        question,
        scorer=engine.scorer(spellings, known.recipe),
        open_vote=engine.open_vote(given, known.recipe, found, question.other),
        as_given=AsGiven(question.listed, given),
    )
    may_follow = _says_it_all(known, worded) and not engine.source.config.is_encoder_decoder
    if len(shown) > MOST_LISTED:
        template = worded.template + worded.shortlisting if may_follow else usual
        slots = build(template, shown=shown[: LENGTH + bool(known.other)])
        shortlist = Shortlist(shown, functools.partial(_listing, slots, shown), question.other)
        return replace(question, listed=[[shortlist.prompt]], shortlist=shortlist)
    after_text = build(worded.template + worded.listing)
    is_usable = may_follow and (after_text.room() > 0 or known.fitted_as_long)
    return replace(
        question,
        listed=[[build(usual)]],
        after_text=after_text if is_usable else None,
        long_text=max(worded.long_text, len("".join(shown).encode())),
        all_long=known.fitted_as_long,
    )


def _as_listed(known: Definition, given: Spellings) -> Spellings:
    """Gives the labels in prose, unless the user's own wording has one as it was given."""
    prose = given.in_prose()
    own = "\n".join([known.question or "", known.system or "", *known.descriptions.values()])
    rewritten = {*chain(*given.words.values())} - {*chain(*prose.words.values())}
    listed = given if any(word in own for word in rewritten) else prose
    return listed.verbatim() if len(given.names) > MOST_LISTED else listed


def _says_it_all(known: Definition, worded: OpenWording) -> bool:
    """Whether the open prompt has all that the user gave for the listed one, but the labels."""
    has_question = known.question == wording.DEFAULT_QUESTION or "{question}" in worded.template
    return has_question and known.template == [wording.DEFAULT_TEMPLATE] and not known.examples


def _prompt(
    known: Definition,
    engine: Engine,
    spellings: Spellings,
    template: str,
    start: str,
    shown: Sequence[str] = (),
) -> Prompt:
    """Builds one template's prompt, with the definition's labels, examples and chat settings."""
    words = known.labels.words if known.multi_label else spellings.words
    examples = tuple((text, words[name][0]) for text, name in known.examples)
    setting = bool(known.chat), known.lead or "", known.system
    return Prompt(
        wording.Wording(template, start, *setting, known.question or "", examples),
        engine.tokenizer,
        engine.source.config.is_encoder_decoder,
        engine.room_before(spellings),
        labels=shown or known.shown(words),
        added=spellings.added,
        literals=known.literals,
        takes_question="question" in known.layout.if_present,
    )


def _listing(prompt: Prompt, shown: Sequence[str], places: Sequence[int]) -> Prompt:
    return prompt.listing([shown[place] for place in places])

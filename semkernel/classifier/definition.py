"""A classifier's whole state as data: what it was told, what its model settled, what it learnt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Self

from pydantic import Field

from semkernel._utils.splits import group_of
from semkernel.calibration import ErrorBound
from semkernel.classifier.fitted_texts import FittedTexts
from semkernel.engine import chat, legibility, wording
from semkernel.engine.core import Engine
from semkernel.engine.correction import Correction
from semkernel.engine.open_prompt import OpenWording
from semkernel.engine.records import BRACES, Form, Layout
from semkernel.errors import InputError
from semkernel.scoring.label_texts import texts_of
from semkernel.scoring.labels import LabelSet
from semkernel.scoring.paths import checked_prune
from semkernel.scoring.recipe import Method, Recipe
from semkernel.scoring.spellings import Spellings
from semkernel.scoring.vote_table import Responses


@dataclass
class Definition:
    """All that a classifier is built from, besides its model.

    The first fields are `Classifier`'s options. They may be given in any form that it takes, and
    are checked and brought to the types below, which are those of the saved file.
    """

    labels: LabelSet
    other: str | None
    descriptions: dict[str, str]
    method: Method
    tau: float | None  # if the user fixed it
    question: str | None
    template: list[str]
    columns: list[str] | None
    system: str | None
    answer_start: list[str] | None
    examples: list[tuple[str, str]]
    chat: bool | None
    multi_label: bool
    min_confidence: float | None
    prune: float
    recipe: Recipe
    # Until `settled`, None stands for what the model or its tokenizer says, as it does above.
    model: str | None = None
    encoder: str | None = None
    max_length: Annotated[int, Field(ge=1)] | None = None
    lead: str | None = None  # between a chat's generation prompt and the answer
    added_tokens: list[str] | None = None  # the labels' words that are scored as one such token
    literals: dict[str, str] = field(default_factory=dict)  # braces that no record fills
    open_prompt: OpenWording | None = None
    responses: Responses | None = None  # about the labels' texts, for `auto`'s table
    open_prior: list[float] | None = None  # in their place, in a classifier that 0.2 saved
    correction: Correction = field(default_factory=Correction)
    fitted_to: Form | None = None
    fitted_columns: list[str] | None = None  # what `{text}` held, whatever `columns` says
    fitted_as_long: bool | None = None  # which listed prompt all texts then get
    fitted_texts: FittedTexts | None = None  # None until it is fitted

    def __post_init__(self) -> None:
        self.labels = self.labels if isinstance(self.labels, LabelSet) else LabelSet(self.labels)
        self.multi_label, self.prune = bool(self.multi_label), checked_prune(self.prune)
        if self.other is not None:
            if self.multi_label:
                raise InputError("other does not go with multi_label, where a text may have none")
            self.labels = self.labels.including(self.other)
            self.other = self.labels.names[self.labels.index(self.other)]
        if len(self.labels.names) < 2 and not self.multi_label:
            raise InputError("give at least two labels, or ask yes or no of one with multi_label")
        if self.min_confidence is not None and not 0 <= self.min_confidence <= 1:
            raise InputError(f"min_confidence must lie in [0, 1], got {self.min_confidence}")
        self.system = wording.checked_system(self.system)
        self.template, self.question = wording.checked_templates(
            self.template, self.question, self.multi_label
        )
        if self.answer_start is not None:
            self.answer_start = wording.one_for_each(self.answer_start, self.template)
        layout = self.layout_for_a_fit
        self.columns = list(layout.columns or ()) or None
        self.descriptions = wording.checked_descriptions(self.descriptions, self.labels)
        self.examples = wording.checked_examples(
            self.examples, self.labels, layout, self.multi_label
        )
        if self.examples:
            wording.check_place("examples", "examples", self.template)
        if self.descriptions and not self.multi_label:
            wording.check_place("descriptions", "labels", self.template)
        self._check_what_was_learnt()

    @property
    def layout(self) -> Layout:
        """Which fields of a record the prompts take, as any fit has fixed them."""
        given = self.layout_for_a_fit
        columns = tuple(self.fitted_columns or given.columns or ()) or None
        return replace(given, columns=columns, fitted_to=self.fitted_to)

    @property
    def layout_for_a_fit(self) -> Layout:
        """The layout as it was given, free of what an earlier fit saw."""
        asked = self.template, self.question, self.columns, self.multi_label
        layout = wording.layout_of(*asked, self.literals)
        return replace(layout, fitted_to="either" if self.fitted_to else None)

    @property
    def shown_labels(self) -> list[str]:
        """Each label as a prompt has it: its first word, and then any description."""
        return self.shown(self.labels.words)

    @property
    def label_texts(self) -> list[list[str]]:
        """For each label, the texts that say what it means: words, description and examples."""
        return texts_of(self.labels, self.descriptions, self.examples, self.other)

    @property
    def is_users_prompt(self) -> bool:
        return wording.is_users_prompt(self.template, self.answer_start, self.multi_label)

    @property
    def may_ask_openly(self) -> bool:
        """Whether the wording was left to us, and the labels have texts that can fill it."""
        is_ours = self.template == [wording.DEFAULT_TEMPLATE] and self.answer_start is None
        return is_ours and not BRACES.search(self.question or "") and any(self.label_texts)

    @property
    def takes_an_encoder(self) -> bool:
        return self.recipe.is_tempered and not self.multi_label and any(self.label_texts)

    @property
    def error_bound(self) -> ErrorBound | None:
        """The fitted error bound, for as long as its threshold is the one in use."""
        bound = self.correction.error_bound
        return bound if bound and bound.min_confidence == self.min_confidence else None

    @property
    def answered_texts(self) -> FittedTexts | None:
        """The texts that it was fitted on with their answers. Only such a fit has a `trust`."""
        return self.fitted_texts if self.correction.trust else None

    def examples_among(self, texts: Sequence[str]) -> set[int]:
        """Finds the rows whose answers the prompt gives away."""
        shown = {group_of(text) for text, _ in self.examples}
        return {row for row, text in enumerate(texts) if shown and group_of(text) in shown}

    def suits_a_probe(self, engine: Engine) -> bool:
        return self.method == "auto" and engine.source.reveals_hidden and not self.multi_label

    def check_legible(self, engine: Engine) -> None:
        """Refuses wording that the model has no tokens for."""
        if engine.classes:  # it is shown none
            return
        wordings = {
            "label": self.shown_labels if self.multi_label else (),
            "description": self.descriptions.values(),
            "template": [BRACES.sub("", each) for each in self.template],
            "question": [BRACES.sub("", self.question or "")],
            "examples": [" ".join(text for text, _ in self.examples)],
            "system message": [self.system or ""],
        }
        for what, texts in wordings.items():
            legibility.check_legible(engine.tokenizer, what, texts)

    def settled(self, engine: Engine) -> Self:
        """Fills in what was left to the model and its tokenizer."""
        if engine.encoder and not self.takes_an_encoder:
            raise InputError(
                "an encoder needs today's method='auto', no multi_label, and labels that are more "
                "than codes or yes and no, unless each has a description or an example"
            )
        max_length = self.max_length if self.fitted_texts else engine.max_length
        if engine.classes:
            return replace(self, model=engine.model_name, max_length=max_length)
        is_chat, lead = chat.is_used(self.chat, engine.tokenizer), self.lead
        if lead is None:
            lead = chat.lead_to_answer(engine.tokenizer, self.system) if is_chat else ""
        starts = [wording.default_answer_start(t, is_chat, self.multi_label) for t in self.template]
        return replace(
            self,
            model=engine.model_name,
            encoder=engine.encoder.name if engine.encoder else None,
            max_length=max_length,
            chat=is_chat,
            lead=lead,
            answer_start=self.answer_start or starts,
            added_tokens=list(self.spell(engine).added),
        )

    def shown(self, words: Mapping[str, Sequence[str]]) -> list[str]:
        """Writes each label as a prompt shows it: its first word, and then any description."""
        return [
            f"{first} ({self.descriptions[name]})" if name in self.descriptions else first
            for name, (first, *_) in words.items()
        ]

    def spell(self, engine: Engine) -> Spellings:
        """Tokenises what the model may answer: the labels, or with `multi_label` no and yes."""
        words = ["no", "yes"] if self.multi_label else self.labels.words
        return engine.spell(words, self.added_tokens)

    def _check_what_was_learnt(self) -> None:
        """Refuses parts that do not go together, as in a damaged file or with other labels."""
        probe, n_labels = self.correction.probe, len(self.labels.names)
        sizes = {len(self.open_prior)} if self.open_prior else set()
        if self.responses and not self.multi_label:
            sizes.add(len(self.responses.labels))
        if probe:
            sizes |= {len(probe.biases), probe.weights.shape[-1]}
        if self.multi_label and self.correction.chains:
            sizes.add(len(self.correction.chains))
        if sizes - {n_labels}:
            raise InputError(f"it was fitted to {max(sizes - {n_labels})} labels, not {n_labels}")
        if (trust := self.correction.trust) and not (
            len(trust) == len(self.correction.chains) and 0 <= min(trust) <= max(trust) <= 1
        ):
            raise InputError("trust must be a share for each chain")
        if self.open_prior and min(self.open_prior) <= 0:
            raise InputError("the open prompt's prior must be positive")
        if self.open_prompt and not (self.open_prior or any(getattr(self.responses, "labels", ()))):
            raise InputError("the open prompt lacks its responses")

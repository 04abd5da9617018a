"""`Classifier`: the public methods, each of which hands its work to a module beside this."""

import math
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np

from semkernel._utils.arrays import Floats, checked_count
from semkernel._utils.progress import Progress, no_progress
from semkernel.calibration.error_bound import DEFAULT_CONFIDENCE_LEVEL, ErrorBound
from semkernel.classifier import choosing, explanation, opening, own_labels, saved
from semkernel.classifier.building import question_of, with_responses
from semkernel.classifier.definition import Definition
from semkernel.classifier.explanation import Explanation
from semkernel.classifier.fingerprint import Fingerprint
from semkernel.classifier.learning import Learner
from semkernel.classifier.report import FitReport
from semkernel.classifier.saved import Saved
from semkernel.engine import legibility
from semkernel.engine.core import Engine
from semkernel.engine.predictions import Predictions, warn_of_notes
from semkernel.engine.question import Question
from semkernel.engine.records import Text, Texts, index_of, own_words, rows_of
from semkernel.engine.wording import OneOrMore
from semkernel.errors import InputError, SemkernelWarning
from semkernel.models import loading
from semkernel.models.identity import Identity
from semkernel.models.options import ModelOptions, check_options, lists_model_options
from semkernel.scoring.label_mass import warn_of_low_mass
from semkernel.scoring.labels import Label, Labels
from semkernel.scoring.paths import DEFAULT_PRUNE
from semkernel.scoring.recipe import Method, Recipe, TopK


class Classifier:
    """Classifies texts: zero-shot with a language model, or with a trained classifier's own labels.

    By default a language model gets two prompts for each text. One asks for a single word, and the
    likeliest tokens vote for the labels. The other lists the labels, or the likeliest five of more
    than eight. With `template` or `answer_start` there is only that prompt. A text-classification
    model gets no prompt, and takes no option about prompts or the vote. Threads may share it.

    Args:
        model: a name on the Hub, a folder, or a loaded model.
        labels: L strings, numbers, booleans or enums, which come back as they were given; or a
            mapping from each to the words that stand for it. A text-classification model needs
            none, and takes only its own.
        other: a further, last label, for texts that fit none of the others.
        descriptions: what some labels mean. They are shown in the prompt, and shape the vote.
        encoder: a sentence encoder's name or folder, for a further opinion.
        tokenizer: a fast tokenizer or its name; by default the one under the model's name.
        method, k, tau, prune, backend: as for `SemanticLogitsProcessor.from_model`.
        question: replaces the default prompt's question.
        template: replaces the prompt. It holds `{text}` or records' fields, such as `{subject}`,
            and may hold `{labels}`, `{question}`, `{examples}` and, with `multi_label`, `{label}`.
            Of a list, each is asked, and their probabilities are averaged.
        columns: the fields of a record that `{text}` holds, each under its name; by default all.
        system: a system message. Without a chat template that takes one, it begins the prompt.
        answer_start: the words that begin the model's answer; or a list, one for each template.
        examples: pairs of a text and its label. They are shown before the text, and shape the vote.
        chat: whether to use the chat template; by default, if there is one.
        multi_label: ask yes or no of each label, so that probabilities need not sum to 1.
        min_confidence: below this, `predict` gives None.
        max_length: the most tokens in a prompt; by default the model's context.
        device, dtype: for a model given by name; by default a GPU in bfloat16, else float32.
        batch_size: the most prompts in a forward pass, or requests under way to a server.
        trust_remote_code: allow a model to run code of its own.
        server: the URL of an OpenAI-compatible server that runs `model`.
        server_model: the server's name for it, if that is another.
        timeout: seconds to wait for one whole reply from the server, and in all between retries.

    Attributes:
        fit_report: the `FitReport` of the last `fit`; None before one, and after `load`.

    Raises:
        TypeError: an argument has the wrong type.
        ValueError: an option is out of range, the model cannot be loaded or cannot give these
            labels, it has no tokens for most of some wording, or the prompt leaves no room for a
            text.
        ServerError: the server cannot be reached, or runs another model.

    Examples:
        >>> import semkernel as sk
        >>> clf = sk.Classifier("google/flan-t5-small", ["positive", "negative"])
        >>> clf.predict(["A wonderful film.", "A dull waste of time.", None]).tolist()
        ['positive', 'negative', None]
        >>> print(clf.prompt("A wonderful film."))
        Which label fits the text best? Answer with one of these labels: positive, negative.
        <BLANKLINE>
        Text: A wonderful film.
        >>> words = "great dull superb awful lovely boring fine bad moving poor".split()
        >>> clf = clf.fit([f"It is {word}." for word in words], ["positive", "negative"] * 5)
        >>> clf.save("reviews.json")
        >>> sk.Classifier.load("reviews.json").predict_proba(["It is dreadful."]).round()
        array([[0., 1.]])
    """

    fit_report: FitReport | None = None
    _chosen: frozenset[str] = frozenset()  # by `most_informative`
    _identity: Identity | None  # of the model that it was fitted on

    @lists_model_options
    def __init__(
        self,
        model: Any,
        labels: Labels | None = None,
        *,
        other: Label | None = None,
        descriptions: Mapping[Any, str] | None = None,
        method: Method = "auto",
        k: TopK = "auto",
        tau: float | None = None,
        question: str | None = None,
        template: OneOrMore | None = None,
        columns: Sequence[str] | None = None,
        system: str | None = None,
        answer_start: OneOrMore | None = None,
        examples: Iterable[tuple[Text, Any]] | Mapping[str, Any] = (),
        chat: bool | None = None,
        multi_label: bool = False,
        min_confidence: float | None = None,
        prune: float = DEFAULT_PRUNE,
        **options: Any,
    ) -> None:
        check_options("Classifier", options)
        recipe = Recipe.resolve(method, k, tau)
        tau = None if tau is None else recipe.tau
        # Everything that can be checked without the model's weights comes before they load.
        running = ModelOptions(**options)
        if classes := loading.classes_of(model, running):
            labels, other, multi_label = own_labels.filled_in(classes, labels, other, multi_label)
        elif labels is None:
            loading.check_exists(model, running.trust_remote_code)
            raise InputError("give the labels; only a text-classification model has its own")
        # As `Any`, since `Definition` takes each in any form and declares only its checked type.
        given: Any = (
            labels, other, descriptions, method, tau, question, template, columns, system,
            answer_start, examples, chat, multi_label, min_confidence, prune, recipe,
        )  # fmt: skip
        definition = Definition(*given)
        definition.recipe = Recipe.resolve(method, k, tau, definition.may_ask_openly)
        if classes:
            definition = own_labels.settled(definition, classes, running)
        self.engine = engine = Engine(model, running, recipe.k, classes)
        if recipe.k and recipe.k > engine.source.max_k:  # so that a fit keeps to what it saw
            definition.recipe = replace(definition.recipe, k=engine.source.max_k)
        definition.check_legible(engine)
        definition = with_responses(definition.settled(engine), engine)
        self._begin(definition, question_of(definition, engine))

    @property
    def classes_(self) -> Any:
        """The labels as an array `[L]`, in the order of `predict_proba`'s columns."""
        return np.array(self.question.labels, dtype=object)

    @property
    def recipe(self) -> Recipe:
        """What `method` resolved to, or what `fit` chose.

        Its fields are `k`, `tau`, `temperature`, `centred`, `open_weight`, `cap` and `softening`.
        """
        return self.definition.recipe

    @property
    def error_bound(self) -> ErrorBound | None:
        """What `fit(..., max_error=)` found; None without one, or once `min_confidence` changes."""
        return self.definition.error_bound

    @property
    def min_confidence(self) -> float | None:
        """Below this confidence, `predict` gives None. It may be set."""
        return self.definition.min_confidence

    @min_confidence.setter
    def min_confidence(self, value: float | None) -> None:
        self._adopt(replace(self.definition, min_confidence=value), self.question)

    def classify(
        self, texts: Texts, *, progress: Progress | None = None, warn: bool = True
    ) -> Predictions:
        """Classify texts, with notes on the rows to treat with care.

        Args:
            texts: N strings, N mappings or a DataFrame. None and NaN count as empty texts.
            progress: called now and then with the number of further texts that are done.
            warn: besides noting the rows that have next to no label mass, name them in a warning.

        Returns:
            `Predictions` for N rows.

        Raises:
            TypeError: `texts` is one string, or holds something else than strings and mappings.
            ValueError: a record lacks a field that the prompt needs; or the classifier was fitted
                on rows of another form, or its model has changed since.
            ServerError: a server fails to answer.
        """
        question, index = self._current(), index_of(texts)
        texts = question.layout.texts(texts)
        result = self.engine.ask(texts, {question: range(len(texts))}, progress)[question]
        if warn:
            warn_of_low_mass(result.label_mass.tolist(), self.definition.is_users_prompt)
        return replace(result, index=index)

    def predict_proba(self, texts: Texts) -> Floats:
        """The labels' probabilities. It warns of low label mass, and of texts that were cut.

        Args:
            texts: N strings, N mappings or a DataFrame. None and NaN count as empty texts.

        Returns:
            A float64 array `[N, L]`. An empty text gets NaN.

        Raises:
            TypeError, ValueError, ServerError: as for `classify`.
        """
        return self._with_warnings(texts).probs

    def predict(self, texts: Texts) -> Any:
        """The likeliest label of each text. It warns as `predict_proba` does.

        Args:
            texts: N strings, N mappings or a DataFrame. None and NaN count as empty texts.

        Returns:
            An object array `[N]` of labels, or with `multi_label` of lists of them. It holds None
            for an empty text, and below `min_confidence`.

        Raises:
            TypeError, ValueError, ServerError: as for `classify`.
        """
        return self._with_warnings(texts).prediction

    def __call__(self, texts: Text | Texts) -> Any:
        """Rank the labels, as transformers' zero-shot pipeline does. It warns as `predict` does.

        Args:
            texts: one string or record; or N of them, or a DataFrame.

        Returns:
            A dict, or a list of N, of the text as `sequence`, the `labels` from the likeliest
            down, and their probabilities as `scores`. An empty text gets empty lists.

        Raises:
            TypeError, ValueError, ServerError: as for `classify`.
        """
        is_one = isinstance(texts, str | Mapping)
        rows = [texts] if is_one else list(rows_of(texts))
        ranked = self._with_warnings(rows).ranked()
        found = [
            {"sequence": text, "labels": list(scores), "scores": list(scores.values())}
            for text, scores in zip(rows, ranked, strict=True)
        ]
        return found[0] if is_one else found

    def explain(self, text: Text) -> Explanation:
        """Which tokens voted for which label, after each prompt.

        Args:
            text: one string, or one record.

        Returns:
            An `Explanation`, which prints as a table.

        Raises:
            ValueError: the text is empty, the model has no tokens for most of it, or it is a
                text-classification model, which has no votes.
        """
        if self.engine.classes:
            raise InputError("no tokens vote in a trained classifier, so there is none to explain")
        question = self._current()
        if not (text := question.layout.text(text)):
            raise InputError("the text is empty")
        legibility.check_legible(self.engine.tokenizer, "text", [own_words(text)])
        return explanation.explain(self.engine, question, text)

    def prompt(self, text: Text, *, label: Any = None) -> str:
        """The first prompt that the model gets. `prompts` gives them all.

        Args:
            text: one string, or one record.
            label: with `multi_label`, the label to ask about; by default the first.

        Returns:
            The prompt, with the chat template applied and the text cut to fit.

        Raises:
            ValueError: `label` is not one of the labels.
        """
        return self.prompts(text, label=label)[0]

    def prompts(self, text: Text, *, label: Any = None) -> list[str]:
        """Every prompt that the model gets for a text. To find a shortlist, this runs the model.

        Args:
            text, label: as for `prompt`.

        Returns:
            The prompts, with the chat template applied and the text cut to fit.

        Raises:
            ValueError: `label` is not one of the labels.
        """
        index = 0 if label is None else self.definition.labels.index(label)
        question = self._current()
        text = question.layout.text(text)
        return [
            each.prompt.encode(text).string for each in self.engine.asked(text, question, index)
        ]

    def fit(
        self,
        texts: Texts,
        answers: Iterable[Any] | None = None,
        *,
        class_shares: Mapping[Any, float] | Sequence[float] | Literal["even"] | None = None,
        probe: bool = True,
        max_error: float | None = None,
        confidence_level: float = DEFAULT_CONFIDENCE_LEVEL,
        check: bool = True,
        progress: Progress | None = None,
        fitting_progress: Progress | None = None,
    ) -> Self:
        """Learn a correction, and freeze it. The model runs over the texts once.

        With texts alone this takes out as much of the prompt's bias as is safe for any mix of
        classes, or all of it given `class_shares`. With answers it chooses a calibrator or a
        probe by cross-validation, and for `"semantic"` tau. The model's weights do not change.

        Args:
            texts: N strings or records, of which at least 10 differ. 200 is a good number.
            answers: N labels or class numbers; with `multi_label`, a list of labels for each text,
                or `[N, L]` zeros and ones. A row with a missing answer is left out, with a warning.
            class_shares: without answers, how common the labels are: `"even"`, a share for each in
                their order, or for some or all by name.
            probe: whether `"auto"` may fit a linear map from the last hidden state, which a
                server does not give. None is fitted there, or with `multi_label`.
            max_error: set `min_confidence` so that at most this share of the answered rows is
                wrong; `error_bound` tells how many are answered. Half of the answers test that. If
                it is out of reach this warns, and `predict` abstains until `min_confidence` is set.
            confidence_level: how sure it must be that `max_error` holds.
            check: refuse answers that seem to belong to other texts, or to other labels.
            progress: called now and then with the number of further texts that are done.
            fitting_progress: called after that, with the further share of the fit that is done.

        Returns:
            The classifier itself. `fit_report` has its classes and its held-out accuracy.

        Raises:
            ValueError: there are too few texts, an answer is not a label, every answer is the same,
                the answers fail the `check`, both `answers` and `class_shares` are given, or
                `max_error` is without `answers`, or with rows that `most_informative` chose. The
                classifier is left as it was.
        """
        if answers is None and max_error is not None:
            raise InputError("max_error needs answers, to count the mistakes by")
        if answers is not None and class_shares is not None:
            raise InputError("give answers or class_shares, not both: answers show the shares")
        version = self.engine.source.weights_version()
        definition, question = self._refreshed()
        recipes = self.candidate_recipes()
        learner = Learner(self.engine, definition, question, recipes, progress, self._chosen)
        if answers is None:
            learnt = learner.from_texts(texts, class_shares, probe)
        else:
            bound = None if max_error is None else (max_error, confidence_level)
            step = fitting_progress or no_progress
            learnt = learner.from_answers(texts, answers, probe, check, bound, step)
        self._adopt(learnt.definition, learnt.question)
        self.fit_report, self._weights_version = learnt.report, version
        self._identity = self.engine.source.identity()
        if self.error_bound and self.min_confidence is None:
            message = f"{self.error_bound} No row gets a prediction until a min_confidence is set."
            warnings.warn(message, SemkernelWarning, stacklevel=2)
        return self

    def most_informative(
        self, texts: Texts, n: int, *, sample: int | None = None, progress: Progress | None = None
    ) -> list[int]:
        """Choose the texts that are most worth labelling: typical ones, of every kind there is.

        They are no random sample, so they serve a `fit`, but neither `max_error` nor a measure of
        accuracy. Copies, the examples and texts whose answers were fitted are passed over.

        Args:
            texts: N strings or records.
            n: how many to choose.
            sample: how many different texts, drawn at random, the model reads; by default 1,000, or
                four times `n`. At most 10,000.
            progress: called now and then with the number of further texts that are done.

        Returns:
            Their places in `texts`, the most informative first; fewer, if there are not that many.

        Raises:
            ValueError: `n` is under 1 or over `sample`, or as for `classify`.
        """
        sample = choosing.checked_sample(checked_count("n", n), sample)
        question = self._current()
        texts = question.layout.texts(texts)
        places = choosing.candidates(self.definition, texts, sample)
        drawn = [texts[place] for place in places]
        chosen = choosing.most_informative(self.engine, question, drawn, n, progress)
        self._chosen |= {choosing.digest_of(drawn[row]) for row in chosen}
        return [places[row] for row in chosen]

    def candidate_recipes(self) -> list[Recipe]:
        """What `fit` chooses among, given answers.

        Returns:
            Recipes that differ in `tau`. There is only one if `tau` was given, for a method other
            than `"semantic"`, and with `multi_label`.
        """
        recipe = self._unfitted_recipe
        is_fixed = self.definition.tau is not None or self.definition.multi_label
        return [recipe] if is_fixed else recipe.with_other_taus()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the prompts, labels, recipe and correction as JSON. The model is only named.

        Of the texts that it was fitted on, the file holds nothing by which one could be confirmed.

        Args:
            path: the file. It is replaced all at once, or not at all.

        Raises:
            OSError: it cannot be written.
        """
        question, definition = self._current(), self.definition
        taken: dict[str, Any] = {
            "correction": replace(definition.correction, error_bound=definition.error_bound),
            "fingerprint": Fingerprint.of(self.engine, definition, question).abridged(),
        }
        saved.write(Saved(**vars(definition) | taken), path)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str] | Saved,
        *,
        model: Any = None,
        strict: bool = True,
        **options: Any,
    ) -> Self:
        """Open what `save` wrote, in this release or an earlier one.

        Args:
            path: the file.
            model: where the same model is now; by default under its saved name.
            strict: if False, only warn when the model, its adapter, the prompt or the labels differ
                from those saved; or a fitted one's `columns`, `max_length` or `prune`.
            options: the constructor's, such as `device`, `server` or `min_confidence`.

        Returns:
            A classifier that gives the probabilities of the one that was saved.

        Raises:
            OSError: the file cannot be read.
            ValueError: it is damaged, is from a later release or does not fit the model; it holds
                a probe that was fitted to answers, and `server` is given; or `options` holds
                `method`, `k`, `tau`, `other` or `multi_label`, which the file fixes.
        """
        self = cls.__new__(cls)
        self.engine, definition, question = opening.opened(path, model, strict, options)
        self._begin(definition, question)
        return self

    def backend_in_use(self) -> str:
        """The backend that counts the votes, found by running one row.

        Returns:
            `"triton"`, `"cuda"`, `"cpu"` or `"torch"`.
        """
        return self.question.backend_in_use()

    def __repr__(self) -> str:
        labels, method = self.definition.labels.values, self.definition.method
        return f"Classifier({self.definition.model!r}, {labels}, method={method!r})"

    def _begin(self, definition: Definition, question: Question) -> None:
        """Takes on its first definition, and notes which weights the model has now."""
        source = self.engine.source
        self._unfitted_recipe = definition.recipe
        self._weights_version = source.weights_version()
        self._identity = source.identity() if definition.fitted_texts else None
        self._adopt(definition, question)

    def _refreshed(self) -> tuple[Definition, Question]:
        """Builds the definition and the question anew, if the caller's model has changed."""
        if self.engine.source.weights_version() == self._weights_version:
            return self.definition, self.question
        definition = replace(self.definition, recipe=self._unfitted_recipe)
        definition = with_responses(definition, self.engine)
        return definition, question_of(definition, self.engine)

    def _current(self) -> Question:
        """Gives the question to ask, after checking whether the model's weights have changed.

        If they have, an unfitted classifier rebuilds its question, and a fitted one raises.
        """
        source = self.engine.source
        if (version := source.weights_version()) != self._weights_version:
            if self._identity is None:
                self._adopt(*self._refreshed())
            elif difference := self._identity.difference(source.identity()):
                raise InputError(f"since this classifier was fitted, {difference}; fit it again")
            self._weights_version = version
        return self.question

    def _adopt(self, definition: Definition, question: Question) -> None:
        """Replaces the question whole, so that a call in another thread sees the old or the new."""
        threshold = definition.min_confidence or 0
        if definition.error_bound and definition.min_confidence is None:
            threshold = math.inf  # the only one that keeps a bound that is out of reach
        self.definition = definition
        self.question = replace(
            question,
            layout=definition.layout,
            correction=definition.correction,
            min_confidence=threshold,
        )

    def _with_warnings(self, texts: Texts) -> Predictions:
        """Classifies, and warns of what the notes say, for callers who will not see them."""
        result = self.classify(texts, warn=False)
        warn_of_low_mass(result.label_mass.tolist(), self.definition.is_users_prompt, stacklevel=4)
        warn_of_notes(result.notes, stacklevel=3)
        return result

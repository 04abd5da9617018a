"""The classifier as a scikit-learn estimator."""

import copy
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, column_or_1d
from sklearn.utils.multiclass import unique_labels
from sklearn.utils.validation import check_consistent_length, check_is_fitted

from semkernel._utils.arrays import Floats
from semkernel.classifier.answers import check_same_index
from semkernel.classifier.core import Classifier
from semkernel.engine import legibility
from semkernel.engine.predictions import warn_of_notes
from semkernel.engine.records import Texts, own_words
from semkernel.engine.wording import OneOrMore
from semkernel.errors import InputError, SemkernelWarning
from semkernel.models import loading
from semkernel.models.options import ModelOptions
from semkernel.scoring.labels import Label, Labels, LabelSet, says_nothing
from semkernel.scoring.recipe import Method, TopK


class SemanticClassifier(ClassifierMixin, BaseEstimator):
    """A `Classifier` for pipelines, cross-validation and searches. Its clones share one model.

    Args:
        model: a name on the Hub, a folder, or a loaded model.
        labels: by default those in `y`. If `y` holds numbers, map each to its word.
        calibrate: whether `fit` learns a correction. If not, it only notes the classes.
        probe, check: as for `Classifier.fit`.
        other, descriptions, question, template, columns, system, answer_start: as for `Classifier`.
        method, k, tau, encoder, tokenizer, device, dtype, trust_remote_code: as for `Classifier`.
        options: any other arguments of `Classifier`, such as `{"max_length": 512}`.

    Attributes:
        classes_: the labels, sorted, in the order of `predict_proba`'s columns.
        classifier_: the fitted `Classifier`, to explain a text or to save.

    Examples:
        >>> from sklearn.model_selection import cross_val_score
        >>> from semkernel.sklearn import SemanticClassifier
        >>> X = ["A wonderful film.", "A dull film.", "I loved it.", "I hated it."]
        >>> estimator = SemanticClassifier("google/flan-t5-small", calibrate=False)
        >>> cross_val_score(estimator, X, ["positive", "negative"] * 2, cv=2)
        array([1., 1.])
    """

    _loaded: "_Loaded | None" = None

    def __init__(
        self,
        model: Any,
        labels: Labels | None = None,
        *,
        calibrate: bool = True,
        probe: bool = True,
        check: bool = True,
        other: Label | None = None,
        descriptions: Mapping[Any, str] | None = None,
        question: str | None = None,
        template: OneOrMore | None = None,
        columns: Sequence[str] | None = None,
        system: str | None = None,
        answer_start: OneOrMore | None = None,
        method: Method = "auto",
        k: TopK = "auto",
        tau: float | None = None,
        encoder: Any = None,
        tokenizer: Any = None,
        device: Any = None,
        dtype: Any = None,
        trust_remote_code: bool = False,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self.model, self.labels, self.calibrate, self.probe = model, labels, calibrate, probe
        self.descriptions, self.question, self.template = descriptions, question, template
        self.columns, self.system, self.answer_start = columns, system, answer_start
        self.method, self.k, self.tau, self.tokenizer = method, k, tau, tokenizer
        self.device, self.dtype, self.trust_remote_code = device, dtype, trust_remote_code
        self.check, self.other, self.encoder, self.options = check, other, encoder, options

    def fit(self, X: Texts, y: Any = None) -> Self:
        """Build the classifier, and with `calibrate` fit it.

        Args:
            X: N strings, N mappings or a DataFrame. Calibrating takes at least 10.
            y: N labels. Without them `labels` must be given, and only the prompt's bias is learnt.

        Returns:
            The estimator itself.

        Raises:
            ValueError: `y` does not match `labels`, or as `Classifier` and its `fit` do.
        """
        options = self.get_params(deep=False)
        options |= options.pop("options") or {}
        calibrate, probe, check = map(options.pop, ("calibrate", "probe", "check"))
        if refused := [name for name in ("multi_label", "min_confidence") if options.get(name)]:
            raise InputError(
                f"an estimator gives each row one class; for {refused[0]} use Classifier"
            )
        if y is not None:
            if check:
                check_same_index(X, y)
            y = np.asarray(column_or_1d(y, warn=True).tolist())  # pandas' objects as they are typed
            check_consistent_length(X, y)
        has_question = any(options[name] for name in ("question", "template", "descriptions"))
        labels = LabelSet(_labels_in(y, has_question) if self.labels is None else self.labels)
        labels = labels if options["other"] is None else labels.including(options["other"])
        order = sorted(range(len(labels.values)), key=lambda i: labels.values[i])
        classes = _classes(labels, order, y)
        places = None if y is None else np.searchsorted(classes, y)

        options["labels"] = labels.as_mapping()
        classifier = Classifier(**self._shared().in_place_of_names(options))
        shown = map(own_words, classifier.question.layout.texts(_texts(X)))
        lost = [legibility.lost_share(classifier.engine.tokenizer, text) for text in shown]
        if lost and np.median(lost) > legibility.ILLEGIBLE:
            raise InputError(f"the model lacks the characters of most texts; {legibility.HINT}")
        if calibrate:
            answers = None if places is None else classifier.classes_[order][places]
            classifier.fit(_texts(X), answers, probe=probe, check=check)
        counts = np.ones(len(order)) if places is None else np.bincount(places, None, len(order))
        self.classifier_, self.classes_ = classifier, classes
        self._order, self._shares = order, counts / counts.sum()
        return self

    def predict_proba(self, X: Texts) -> Floats:
        """The classes' probabilities.

        Args:
            X: N strings, N mappings or a DataFrame.

        Returns:
            `[N, L]`. A row that cannot be scored, such as an empty text, gets the classes' shares
            in `y`, since scikit-learn takes no NaN.

        Raises:
            ValueError: the estimator is not fitted, or a record lacks a field.
        """
        check_is_fitted(self)
        result = self.classifier_.classify(_texts(X))
        probs = result.probs[:, self._order]
        warn_of_notes(result.notes, stacklevel=2, unscored="have no score")
        if (unscored := np.isnan(probs).any(1)).any():
            message = f"{unscored.sum()} of {len(probs)} texts have no score, and get the classes'"
            warnings.warn(f"{message} shares", SemkernelWarning, stacklevel=2)
            probs[unscored] = self._shares
        return probs

    def predict(self, X: Texts) -> Any:
        """The likeliest class of each text.

        Args:
            X: N strings, N mappings or a DataFrame.

        Returns:
            `[N]`, of `classes_`.

        Raises:
            ValueError: as for `predict_proba`.
        """
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def __sklearn_clone__(self) -> Self:
        """scikit-learn's own would copy a loaded model, and load a named one for every fold."""
        clone = type(self)(
            **{
                name: value if name in ("model", "tokenizer") else copy.deepcopy(value)
                for name, value in self.get_params(deep=False).items()
            }
        )
        clone._loaded = self._shared()
        return clone

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = tags.input_tags.dict = tags.input_tags.one_d_array = True
        return tags

    def _shared(self) -> "_Loaded":
        self._loaded = self._loaded or _Loaded()
        return self._loaded


class _Loaded:
    """The model that an estimator or its clones last loaded. It is freed when they are."""

    def __init__(self) -> None:
        self._key: Any = None
        self._model: Any = None

    def in_place_of_names(self, options: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(options["model"], (str, os.PathLike)) or options.get("server"):
            return options
        name = os.path.expanduser(options["model"])
        how = options["device"], options["dtype"], options["trust_remote_code"]
        if loading.classes_of(name, ModelOptions(trust_remote_code=how[2])):
            return options  # a trained classifier is quick to load
        if (key := (os.path.abspath(name), *how)) != self._key:
            self._key = self._model = None  # or two models would be held at once
            self._model, self._key = loading.load_model(name, *how), key
        return options | {"model": self._model, "device": None, "dtype": None}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Pickles it empty, so that another process loads its own model."""
        return _Loaded, ()


def _labels_in(y: Any, has_question: bool) -> list[Any]:
    if y is None:
        raise InputError("give labels to the estimator, or y to fit")
    if y.dtype == object or (y.dtype.kind == "U" and "nan" in y):
        raise InputError("y has missing values; drop those rows")
    labels = unique_labels(y).tolist()
    if says_nothing(map(str, labels), has_question):
        raise InputError(
            f"y holds {labels[0]!r}, {labels[-1]!r} and the like, which tell the model nothing; "
            "cross_val_predict and ensembles also pass it on as numbers. Say what they mean, as "
            "in labels={0: 'negative', 1: 'positive'}, or labels=['negative', 'positive'], sorted"
        )
    return list(labels)


def _classes(labels: LabelSet, order: list[int], y: Any) -> Any:
    """The sorted labels; or their places, if scikit-learn has turned `y` into those."""
    classes = np.array([labels.values[i] for i in order])
    if y is None or not (unknown := set(y.tolist()) - set(labels.values)):
        return classes
    if y.dtype.kind not in "iu" or not set(y.tolist()) <= set(range(len(order))):
        known = ", ".join(map(repr, labels.values))
        raise InputError(f"y has {min(unknown, key=str)!r}, which is none of the labels: {known}")
    if order != sorted(order):
        raise InputError(
            "y holds class numbers, which scikit-learn counts along the sorted labels; give "
            "labels sorted, or map each number to its word"
        )
    return np.arange(len(order))


def _texts(X: Any) -> Texts:
    """Flattens `[N, 1]`, which is how a `ColumnTransformer` passes one column on."""
    return X[:, 0] if isinstance(X, np.ndarray) and X.shape[1:] == (1,) else X

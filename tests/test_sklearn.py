import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import ColumnTransformer
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline

import semkernel as sk
from semkernel.models import loading
from semkernel.sklearn import SemanticClassifier
from tests.conftest import T5, load_model

pytestmark = pytest.mark.hub
WORDS = ["great", "dull", "superb", "awful", "lovely", "boring", "fine", "bad", "moving", "poor"]
X = [f"{it} is {word}." for it in ("The film", "This book") for word in WORDS]
Y = ["positive", "negative"] * 10


def make(labels=None, **options):
    model, tokenizer = load_model(T5)
    defaults = {"tokenizer": tokenizer, "calibrate": False, "method": "constrained"}
    return SemanticClassifier(model, labels, **defaults | options)


def test_a_named_model_is_loaded_once_for_a_whole_search(monkeypatch):
    loads, load = [], loading.load_model
    monkeypatch.setattr(loading, "load_model", lambda *key: loads.append(key) or load(*key))
    named = SemanticClassifier(T5, method="constrained", tokenizer=load_model(T5)[1])
    pipeline = make_pipeline(ColumnTransformer([("text", "passthrough", ["body"])]), named)
    grid = {"semanticclassifier__calibrate": [False, True]}
    search = GridSearchCV(pipeline, grid, cv=2, scoring="neg_log_loss", error_score="raise")
    frame = pd.DataFrame({"id": range(20), "body": X})
    assert search.fit(frame, pd.Series(Y, dtype="category")).predict(frame[:2]).tolist() == Y[:2]
    assert search.cv_results_["mean_test_score"].min() > -0.1
    assert len(loads) == 1
    assert len(pickle.dumps(clone(named).set_params(tokenizer=None))) < 10_000


def test_a_clone_shares_a_loaded_model_and_is_not_fitted():
    fitted = make(["positive", "negative"]).fit(X)
    other = clone(fitted)
    assert other.model is fitted.model
    assert other.labels == fitted.labels
    assert other.labels is not fitted.labels
    with pytest.raises(NotFittedError):
        other.predict(X)


@pytest.mark.parametrize("calibrate", [False, True])
def test_it_is_the_classifier_with_sorted_columns(calibrate):
    estimator = make(["positive", "negative"], calibrate=calibrate).fit(X, Y)
    model, tokenizer = load_model(T5)
    plain = sk.Classifier(model, Y[:2], tokenizer=tokenizer, method="constrained")
    expected = (plain.fit(X, Y) if calibrate else plain).predict_proba(X[:4])
    assert estimator.classes_.tolist() == ["negative", "positive"]
    np.testing.assert_allclose(estimator.predict_proba(X[:4]), expected[:, ::-1])


def test_numbers_and_records():
    records, y = [{"review": text} for text in X[:8]], [5, 1] * 4
    assert cross_val_score(make({5: "positive", 1: "negative"}), records, y, cv=2).min() > 0.7


@pytest.mark.parametrize("ensemble", [True, False])
def test_calibrated_by_scikit_learn(ensemble):
    calibrated = CalibratedClassifierCV(make(["negative", "positive"]), cv=2, ensemble=ensemble)
    assert calibrated.fit(X[:8], Y[:8]).predict(X[10:14]).tolist() == Y[10:14]


def test_classes_that_scikit_learn_has_numbered_are_never_misread():
    def probs(labels):
        return cross_val_predict(make(labels), X[:4], Y[:4], cv=2, method="predict_proba")

    assert probs(["negative", "positive"]).argmax(1).tolist() == [1, 0, 1, 0]
    with pytest.raises(ValueError, match="give labels sorted"):
        probs(["positive", "negative"])
    with pytest.raises(ValueError, match="tell the model nothing"):
        probs(None)


def test_texts_that_the_model_cannot_read_are_refused():
    with pytest.raises(ValueError, match="multilingual"):
        make().fit(["很好", "太差了"], Y[:2])


def test_an_empty_text_gets_the_classes_shares():
    with pytest.warns(sk.SemkernelWarning, match="1 of 2 texts"):
        probs = make().fit(X[:3], Y[:3]).predict_proba([None, X[0]])
    np.testing.assert_allclose(probs[0], [1 / 3, 2 / 3])


@pytest.mark.parametrize(
    ("options", "y", "message"),
    [
        ({}, None, "give labels"),
        ({}, ["a", None], "missing values"),
        ({}, ["a", np.nan], "missing values"),
        ({}, [0.5, 0.7], "Unknown label type"),
        ({}, ["a", "b", "c"], "inconsistent numbers"),
        ({}, [[0, 1], [1, 0]], "1d array"),
        ({"labels": ["a", "b"]}, ["a", "c"], "y has 'c'"),
        ({"options": {"min_confidence": 0.9}}, ["a", "b"], "for min_confidence use Classifier"),
    ],
)
def test_mistakes_are_named(options, y, message):
    with pytest.raises(ValueError, match=message):
        make(**options).fit(X[:2], y)

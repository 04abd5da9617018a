import enum
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from semkernel.classifier.answers import checked_answers
from semkernel.classifier.shares import checked_shares
from semkernel.scoring.labels import LabelSet, names_among

Tone = enum.Enum("Tone", {"CALM": "calm", "RUDE": "rude"}, type=str)
Size = enum.IntEnum("Size", ["small", "large"])
MISSING = [None, np.nan, np.float32("nan"), pd.NA, pd.NaT, np.datetime64("NaT"), np.ma.masked]
MISSING += [Decimal("nan"), torch.tensor(np.nan), "", " ", "nan", "NA", "None", "<NA>", "#N/A"]


@pytest.mark.parametrize(
    ("labels", "values", "names"),
    [
        (range(1, 3), [1, 2], ["1", "2"]),
        ([True, False], [True, False], ["True", "False"]),
        (np.array([1.0, 0.1], dtype=np.float32), [1.0, 0.1], ["1", "0.1"]),
        (np.array(["a", "b"]), ["a", "b"], ["a", "b"]),
        (torch.tensor([3, 4]), [3, 4], ["3", "4"]),
        (pd.Series([2, 1, 2], dtype="Int64").unique(), [2, 1], ["2", "1"]),
        (pd.Series(["b", "a"], dtype="category"), ["b", "a"], ["b", "a"]),
        (pa.array(["a", "b"]), ["a", "b"], ["a", "b"]),
        (Tone, list(Tone), ["calm", "rude"]),
        (Size, list(Size), ["small", "large"]),
        ({0: "no", 1: ["yes", 1]}, [0, 1], ["0", "1"]),
    ],
)
def test_labels_keep_their_values_and_find_themselves(labels, values, names):
    found = LabelSet(labels)
    assert (found.names, found.values) == (names, values)
    assert list(map(type, found.values)) == list(map(type, values))
    assert list(map(found.find, labels)) == list(map(found.find, names)) == [0, 1]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["a", np.nan], "missing value cannot be a label"),
        (["a", None], "missing value cannot be a label"),
        ([1, "1"], "given twice"),
        ([1, True], "are equal"),
        (["a", b"b"], "a string, a number"),
        (pd.DataFrame({"a": [1], "b": [2]}), "got a table"),
    ],
)
def test_what_cannot_be_labels(labels, message):
    with pytest.raises((ValueError, TypeError), match=message):
        LabelSet(labels)


@pytest.mark.parametrize("missing", MISSING, ids=repr)
def test_a_missing_answer_however_spelled(missing):
    y, rows = checked_answers(["b", missing, "a"], LabelSet(["a", "b"]), 3, False)
    assert (y[[0, 2]].tolist(), rows) == ([1, 0], {1})
    y, rows = checked_answers([["b"], missing, []], LabelSet(["a", "b"]), 3, True)
    assert (y[[0, 2]].tolist(), rows) == ([[0, 1], [0, 0]], {1})


def test_a_label_may_look_like_a_gap():
    labels = LabelSet(["NA", "None", "nan"])
    assert list(map(labels.find, ["na", "none", "nan", None, np.nan])) == [0, 1, 2, None, None]
    assert names_among(["NA", "none", "Low", "low.", "null", "#REF!"]) == ["Low", "none"]
    assert names_among(["2.0", "1", "1.0"]) == ["1", "2"]
    assert names_among(["2.0", "1.5"]) == ["1.5", "2.0"]


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.lists(st.integers(-3, 9), min_size=2, max_size=5, unique=True),
    st.sampled_from([int, str, float]),
    st.sampled_from(["float64", "Int64", "object", "string", "category"]),
)
def test_numbers_are_labels_and_never_places(numbers, kind, dtype):
    answers = pd.Series([*numbers, None], index=range(9, 10 + len(numbers))).astype(dtype)
    labels = LabelSet(list(map(kind, numbers)))
    y, missing = checked_answers(answers, labels, len(answers), False)
    assert (y[:-1].tolist(), missing) == (list(range(len(numbers))), {len(numbers)})
    if 0 not in numbers:
        with pytest.raises(ValueError, match="not one of the labels"):
            labels.find(0, by_number=True)


def test_class_numbers_indicators_and_shares():
    words, flags = LabelSet(["a", "b"]), LabelSet([True, False])
    assert checked_answers(pd.Series([1, None, 0]), words, 3, False).y.tolist() == [1, 0, 0]
    assert checked_answers([1, 0], flags, 2, False).y.tolist() == [0, 1]
    assert checked_answers(np.eye(3), LabelSet([2, 1, 0]), 3, True).y.tolist() == np.eye(3).tolist()
    counted = pd.Series(["b", "b", "b", "a"]).value_counts(normalize=True)
    assert checked_shares(counted, words, False) == [0.25, 0.75]
    assert checked_shares(pd.Series([0.4, 0.6]), words, False) == [0.4, 0.6]
    assert checked_shares(pd.Series({0: 0.9, 1: 0.1}), LabelSet([1, 0]), False) == [0.1, 0.9]
    y, missing = checked_answers([[1, 0, 0], None, [0, np.nan, 1]], LabelSet(range(3)), 3, True)
    assert (y[0].tolist(), missing) == ([1, 0, 0], {1, 2})
    frame = pd.DataFrame({"b": [True, False], "a": [False, False]})
    assert checked_answers(frame, words, 2, True).y.tolist() == [[0, 1], [0, 0]]
    for table in frame, {"a": 0, "b": 1}:
        with pytest.raises(TypeError, match="answers must be"):
            checked_answers(table, words, 2, False)


def test_any_iterable_lists_a_rows_labels():
    answers = [{"b": 1}.keys(), map(str.lower, "A"), {"a": 1, "b": 1}]
    y, _ = checked_answers(answers, LabelSet(["a", "b"]), 3, True)
    assert y.tolist() == [[0, 1], [1, 0], [1, 1]]

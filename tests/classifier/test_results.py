"""Reading `Predictions` and `Explanation`. No model runs."""

import enum
import re
import sys
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest

import semkernel as sk
from semkernel.classifier.explanation import PromptVotes, TokenVote
from semkernel.engine.predictions import result_columns
from semkernel.scoring.labels import NamedNumber

PROBS = [[1 / 3, 2 / 3], [np.nan, np.nan], [0.55, 0.45]]
MARKUP = '<img src=x onerror="alert(1)">&lt;'
Stars = enum.IntEnum("Stars", {"poor": 1, "good": 4})
Grade = enum.Enum("Grade", {"poor": 1, "good": 4})


class Page(HTMLParser):
    """What a browser makes of some HTML."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts.append(data)


def results(labels, probs=PROBS, **options):
    probs = np.array(probs, dtype=float).reshape(-1, len(labels))
    empty = np.isnan(probs).any(1)
    mass = np.where(empty, np.nan, 0.9)
    return sk.Predictions(list(labels), probs, mass, empty, np.zeros_like(empty), **options)


def explanation(labels, token="yes", prompt="Well?"):
    share = 1 / len(labels)
    first = PromptVotes(
        prompt, 0.25, 0.9, [TokenVote(token, each, 0.5, 1.0, share / 4) for each in labels]
    )
    second = PromptVotes(prompt, 0.75, 0.9, [TokenVote(None, labels[0], 0.1, 1.0, 0.75)])
    probs, asked = dict.fromkeys(labels, share), [first, second]
    votes = sorted(first.votes + second.votes, key=lambda vote: -vote.share)
    return sk.Explanation(labels[0], probs, 0.9, votes, asked, prompt)


def test_an_empty_result_has_no_rows():
    empty = results("ab", [])
    assert (len(results("ab")), len(empty)) == (3, 0)
    assert empty.to_frame().shape == (0, 6)
    assert "0 rows × 2 labels" in empty._repr_html_()


@pytest.mark.parametrize("labels", [["a", "b"], [1, 4], [False, True], list(Stars), list(Grade)])
def test_the_frame_keeps_labels_and_digits(labels):
    frame = results(labels, min_confidence=0.6).to_frame()
    assert list(frame) == list(result_columns(labels, []))
    assert list(map(repr, frame["prediction"])) == [repr(labels[1]), "None", "None"]
    np.testing.assert_array_equal(frame.iloc[:, 3:5], PROBS)
    assert frame["prediction_note"].tolist() == [None, "empty text", "abstained"]


@pytest.mark.parametrize(
    "index", [pd.Index([2, 0, 2], name="id"), pd.MultiIndex.from_arrays(map(list, ["xxy", "pqp"]))]
)
def test_the_frame_takes_the_index_and_keeps_its_order(index):
    result = results("ab", index=index, multi_label=True)
    pd.testing.assert_index_equal(result.to_frame().index, index)
    assert result.to_frame()["prediction"].tolist() == [["b"], None, ["a"]]
    assert str(index[2]) in Page(result._repr_html_()).texts


@pytest.mark.parametrize("result", [results("ab"), explanation("ab")])
def test_only_the_frame_needs_pandas(result, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    assert "table" in Page(result._repr_html_()).tags
    with pytest.raises(ImportError, match="to_frame needs pandas: pip install"):
        result.to_frame()


@pytest.mark.parametrize(
    ("labels", "values"),
    [
        ([1, 4], [1, 4]),
        ([np.float32(0.5), np.int8(0)], [0.5, 0]),
        ([True, False], [1, 0]),
        (Stars, [1, 4]),
        (Grade, [1, 4]),
        ([NamedNumber.of(1, "poor"), NamedNumber.of(4, "good")], [1, 4]),
        (["-1", "+2.5"], [-1, 2.5]),
    ],
)
def test_the_expected_value(labels, values):
    expected = [(values[0] + 2 * values[1]) / 3, np.nan, 0.55 * values[0] + 0.45 * values[1]]
    np.testing.assert_allclose(results(labels, min_confidence=0.9).expected_value, expected)


@pytest.mark.parametrize("label", ["good", "nan", "inf", "1_0", "1,5", "4 stars", np.inf])
def test_a_label_that_is_no_number_is_named(label):
    with pytest.raises(sk.InputError, match=re.escape(f"numbers, got {label!r}")):
        _ = results(["1", label]).expected_value


def test_several_labels_to_a_text_have_no_expected_value():
    with pytest.raises(sk.InputError, match="multi_label"):
        _ = results([1, 2], multi_label=True).expected_value


def test_a_notebook_shows_the_numbers_and_notes():
    assert Page(results("ab", PROBS[:2])._repr_html_()).texts == [
        *["prediction", "confidence", "label mass", "a", "b"],
        *["0", "b", "0.667", "0.900", "0.333", "0.667"],
        *["1", "empty text", "2 rows × 2 labels"],
    ]


@pytest.mark.parametrize(("n_rows", "n_labels"), [(100_000, 3), (30, 1000), (21, 11)])
def test_a_notebook_shows_both_ends_of_a_large_result(n_rows, n_labels):
    probs = np.zeros((n_rows, n_labels))
    probs[:-1, 0] = probs[-1, -1] = 1
    page = Page(results([f"l{i}" for i in range(n_labels)], probs)._repr_html_())
    assert (page.tags.count("tr"), page.tags.count("th")) == (22, 8)
    assert page.texts[page.texts.index(str(n_rows - 1)) + 1] == f"l{n_labels - 1}"


@pytest.mark.parametrize("others", [["b"], list("abcdefghijkl")])
def test_a_notebook_keeps_text_as_text(others):
    labels = [MARKUP, *others]
    result = results(labels, np.eye(len(labels))[0], index=[MARKUP])
    for shown in (result, explanation(labels, MARKUP, MARKUP)):
        page = Page(shown._repr_html_())
        assert "img" not in page.tags
        assert MARKUP in page.texts


@pytest.mark.parametrize("labels", [["a", "b"], list(Stars), [1, 2.5]])
def test_the_frame_of_votes(labels):
    found = explanation(labels)
    frame = found.to_frame()
    rows = [TokenVote(*row[:-1]) for row in frame.itertuples(index=False)]
    assert repr(rows) == repr(found.votes)
    assert frame.groupby("prompt")["share"].sum().to_dict() == {1: 0.25, 2: 0.75}


def test_an_explanation_without_votes():
    found = sk.Explanation(None, {"a": np.nan, "b": np.nan}, 0.0, [], [])
    assert found.to_frame().shape == (0, 6)
    assert "No label (label mass 0.00)" in Page(found._repr_html_()).texts


def test_a_notebook_shows_the_first_rows_of_a_large_explanation():
    page = Page(explanation([f"l{i}" for i in range(400)])._repr_html_())
    assert page.tags.count("tr") == 2 * 22
    assert {"380 more", "381 more"} < set(page.texts)


def test_a_printed_explanation_sums_up_its_smaller_votes():
    votes = [TokenVote(f"word{n}", "joy", 0.02, 1.0, 0.02) for n in range(50)]
    _, *lines = str(sk.Explanation("joy", {"joy": 1.0}, 1.0, votes, [])).splitlines()
    assert len(lines) == 21
    assert lines[-1].split() == ["60.0%", "30", "smaller", "votes"]

import json
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support

from semkernel.evaluation.breakdown import Breakdown
from semkernel.evaluation.comparison import Comparison
from semkernel.evaluation.methods import Candidates
from semkernel.evaluation.report import _matrix, render
from tests.classifier.test_results import MARKUP, Page
from tests.cli.conftest import cli  # noqa: F401
from tests.samples import write_csv
from tests.test_metrics import sample


def breakdown(probs, y):
    probs, y = np.array(probs), np.array(y)
    return Breakdown(probs, y, [f"l{i}" for i in range(probs.shape[1])], np.arange(len(y)), None)


@pytest.mark.parametrize("n_classes", [2, 77])
def test_against_scikit_learn(n_classes):
    probs, y = sample(0, 100, n_classes)
    found, every = breakdown(probs, y), {"labels": range(n_classes)}
    np.testing.assert_array_equal(found.confusion, confusion_matrix(y, probs.argmax(1), **every))
    expected = precision_recall_fscore_support(y, probs.argmax(1), **every, zero_division=np.nan)
    for name, values in zip(("precision", "recall", "f1", "support"), expected, strict=True):
        np.testing.assert_allclose(np.array([c[name] for c in found.classes()], float), values)


def test_worked_values():
    found = breakdown([[0.7, 0.3], [0.9, 0.1], [0.6, 0.4], [0.2, 0.8]], [1, 1, 0, 1]).to_dict()
    assert found["confusion"] == {"l0": {"l0": 1}, "l1": {"l0": 2, "l1": 1}}
    assert [each["confidence"] for each in found["classes"]] == pytest.approx([2.2 / 3, 0.8])
    assert [each["mistaken_for"] for each in found["classes"]] == [None, "l0"]
    assert [(m["row"], m["answer_probability"]) for m in found["mistakes"]] == [(2, 0.1), (1, 0.3)]
    at = {each.pop("threshold"): each for each in found["thresholds"]}
    assert list(at) == [0, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99]
    assert (at[0.7]["coverage"], at[0.7]["error"]["value"]) == (0.75, 2 / 3)
    assert at[0.9]["error"] == pytest.approx({"value": 1, "low": 0.025, "high": 1})
    assert at[0.95] == {"rows": 0, "coverage": 0, "error": None}


def test_a_large_matrix_shows_the_classes_with_mistakes():
    answers = [*range(300), 298]
    matrix = _matrix(breakdown(np.eye(300)[[*range(300), 299]], answers))
    assert {len(matrix), *(len(cells) for _, cells in matrix)} == {100}
    assert (matrix[-2][0], matrix[-2][1][-1]) == ("l298", ("l299", 1, 0.5))


def test_the_page_keeps_text_as_text():
    probs, y = sample(0, 30, 3)
    scored = Candidates(np.arange(30), y, {"given": probs, "calibrated": np.eye(3)[y]})
    labels, text = [MARKUP, '"><script>', "$\\a{$"], "<script>{{ 1 }}"
    page = Page(render(Comparison("title", labels, scored, [text] * 30, resamples=2)))
    assert ("script" in page.tags, page.tags.count("img")) == (False, 2)
    assert {*labels, text, "There are none."} < set(page.texts)


def test_the_command_counts_rows_as_the_file_does(cli):  # noqa: F811
    skipped = [["", 0.5, 0.5], ["a", "", ""]]
    right = [["a", 0.6, 0.4], ["b", 0.3, 0.7]] * 10
    write_csv(Path("p.csv"), [["label", "p_a", "p_b"], *skipped, *right, ["a", 0.125, 0.875]])
    figures = json.loads(cli("evaluate", "p.csv", "--json", "-", "--resamples", "10").out)
    assert list(figures) == ["title", "rows", "labels", "bins", "methods", "grid", "breakdowns"]
    assert figures["breakdowns"]["given"]["mistakes"] == [
        {"row": 23, "text": None, "answer": "a", "prediction": "b"}
        | {"confidence": 0.875, "answer_probability": 0.125}
    ]
    for method, each in figures["breakdowns"].items():
        errors = [row["error"] for row in each["thresholds"] if row["error"]]
        for found in [*errors, *figures["methods"][method].values()]:
            assert found.get("low", 0) <= found["value"] <= found.get("high", 1)

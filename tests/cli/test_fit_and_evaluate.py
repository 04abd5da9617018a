import json
import re
import warnings
from pathlib import Path

import numpy as np
import pytest

import semkernel as sk
from semkernel.calibration import Temperature
from semkernel.calibration.probe import Probe
from semkernel.classifier import fitted_texts, saved
from semkernel.cli.fit import _in_words
from semkernel.engine.correction import Correction
from tests.conftest import T5
from tests.samples import ANSWERS, EXAMPLE_FILE, LABELS, TEXTS, answered_file, read_csv, write_csv
from tests.test_metrics import sample

QUICK = ["--resamples", "20"]
PROBE = Probe(1, np.zeros((9, 3)), np.zeros(3))


@pytest.mark.hub
def test_fit_classify_and_evaluate_with_the_saved_classifier(cli, monkeypatch):
    write_csv(
        Path("fit.csv"), [["text", "Label"], *zip(TEXTS[:24], ANSWERS, strict=False), ["Hm", ""]]
    )
    said = cli("fit", "fit.csv", "-m", T5, "-o", "c.json").err
    assert "24 texts with answers, leaving out 1 of the file's 25 rows" in said
    assert "Classes: anger 8, fear 8, joy 8.\nAccuracy: " in said
    assert "That is on 24 of the texts, each scored by a fit that did not see it." in said
    cli("classify", EXAMPLE_FILE, "-c", "c.json", "-o", "out.csv")
    row = read_csv(Path("out.csv"))[0]
    expected = sk.Classifier.load("c.json").predict_proba([row["text"]]).max()
    assert float(row["confidence"]) == pytest.approx(expected, abs=1e-4)
    assert "other labels" in cli("classify", EXAMPLE_FILE, "-c", "c.json", "-l", "a,b", code=1).err

    result = cli("evaluate", answered_file(Path("all.csv")), "-c", "c.json", "--json", "-", *QUICK)
    figures = json.loads(result.out)
    assert (figures["rows"], "saved" in figures["methods"]) == (36, True)

    monkeypatch.setattr(fitted_texts, "_key", lambda: b"another user's")
    write_csv(Path("few.csv"), [["text", "label"], *zip(TEXTS[:12], ANSWERS, strict=False)])
    elsewhere = "evaluate", "few.csv", "-c", "c.json", *QUICK
    with warnings.catch_warnings(action="always"):
        result = cli(*elsewhere)
    assert ("saved" in result.out, "set --unseen" in result.err) == (False, True)
    assert "saved" in cli(*elsewhere, "--unseen").out


@pytest.mark.hub
def test_fit_on_texts_alone_takes_all_some_or_no_shares(cli):
    Path("in.txt").write_text("\n".join(TEXTS[:12]))
    command = ["fit", "in.txt", "-m", T5, "-l", "joy,fear", "-o", "c.json", "--overwrite"]
    assert "--class-shares corrects much more" in cli(*command).err
    for shares, arguments in ("even", ""), ("joy=0.75", "class_shares=[0.75, 0.25]"):
        assert "bias toward some labels is reduced" in cli(*command, "--class-shares", shares).err
        assert str(saved.read("c.json").correction) == f"PriorCorrection({arguments})"
    assert "Loading" not in cli(*command, "--class-shares", "joy=90", code=1).err


@pytest.mark.parametrize(
    ("correction", "words"),
    [
        (Correction([[]], None, [1.0]), "^none, "),
        (Correction([[Temperature()]], None, [0.998]), r"recalibrated \(Temperature\)$"),
        (Correction([[]], PROBE, [0.94]), "hidden states. Each result is 94% that, and 6% the unc"),
        (Correction([[Temperature()]], PROBE), "is reduced, and similar texts"),
        (Correction([[Temperature()], []], None, [0.5, 1.0]), "of 1 of the 2 labels"),
    ],
)
def test_a_correction_is_told_in_plain_words(correction, words):
    assert re.search(words, _in_words(correction, multi_label=len(correction.chains) > 1))


@pytest.mark.parametrize("command", [["evaluate"], ["fit", "-o", "c.json"]], ids=str)
@pytest.mark.parametrize("codes", [(0, 1), ("LABEL_0", "LABEL_1"), (True, False)], ids=str)
def test_answers_that_are_mere_codes_must_be_explained(cli, command, codes):
    write_csv(Path("in.csv"), [["text", "label"], *zip(TEXTS, codes * 30, strict=True)])
    assert "say what they mean, as in --labels" in cli(*command, "in.csv", code=1).err


def test_another_models_score_is_no_share_of_raters(cli):
    rows = [(text, "ab"[n % 2], 0.6, 0.4, 0.9 * (n % 2)) for n, text in enumerate(TEXTS)]
    write_csv(Path("p.csv"), [["text", "label", "p_a", "p_b", "score"], *rows])
    assert "raters" not in cli("evaluate", "p.csv", *QUICK).out
    assert "raters" in cli("evaluate", "p.csv", "--share-column", "score", *QUICK).out


def test_copies_of_a_text_narrow_no_interval(cli):
    probs, y = sample(0, 60, 2)
    rows = [(text, "ab"[i], *p) for text, i, p in zip(TEXTS, y, probs, strict=True)]

    def brier(copies):
        write_csv(Path("p.csv"), [["text", "label", "p_a", "p_b"], *rows * copies])
        return json.loads(cli("evaluate", "p.csv", "--json", "-", *QUICK).out)["methods"]["given"][
            "brier"
        ]

    assert brier(9) == pytest.approx(brier(1))


@pytest.mark.hub
def test_the_report_is_whole_and_keeps_text_as_text(cli):
    texts = ["<script>alert(1)</script> {{ 1 }}", *TEXTS[1:]]
    shares = [0.6 if answer == "joy" else 0.1 for answer in ANSWERS]
    write_csv(
        Path("<b>.csv"),
        [["text", "label", "rater_share"], *zip(texts, ANSWERS, shares, strict=True)],
    )
    options = ["-m", T5, "-l", ",".join(LABELS), "--report", "r.html", "--json", "r.json", *QUICK]
    table = cli("evaluate", "<b>.csv", *options).out
    assert table.split()[:4] == ["constrained", "semantic", "auto", "calibrated"]

    figures, page = json.loads(Path("r.json").read_text()), Path("r.html").read_text()
    y = [LABELS.index(answer) for answer in ANSWERS]
    brier = sk.metrics.brier(sk.Classifier(T5, LABELS, method="semantic").predict_proba(texts), y)
    [cell] = [cell for cell in figures["grid"] if (cell["k"], cell["tau"]) == (50, 0.8)]
    found = figures["methods"]["semantic"]["brier"]
    assert found["low"] < found["value"] == cell["brier"] == pytest.approx(brier, abs=1e-4)
    assert "raters called\njoy" in page
    assert "&lt;script&gt;alert(1)&lt;/script&gt; {{ 1 }}" in page
    assert not re.search("<script|<b>|http://|https://", page)
    assert page.count('<img src="data:') == 4


def test_ready_made_probabilities_with_decimal_commas(cli):
    probs, y = sample(0, 300, 2, sharpen=4)
    lines = [
        f"{'AB'[i]};{a:.6f};{b:.6f}".replace(".", ",") for (a, b), i in zip(probs, y, strict=True)
    ]
    Path("p.csv").write_text("\n".join(["label;p_a;p_b", *lines, "a;;"]))
    result = cli("evaluate", "p.csv", "--json", "-", "--report", "r.html", *QUICK)
    given, calibrated = json.loads(result.out)["methods"].values()
    assert given["ece"]["value"] == pytest.approx(sk.metrics.ece(probs, y), abs=1e-4)
    assert calibrated["ece"]["value"] < 0.5 * given["ece"]["value"]
    assert "1 of 301 rows left out" in result.err


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("c,0.5,0.5", "row 21: 'c' is not one"),
        ("a,high,0.5", "row 21 has 'high'"),
        ("a,0.9,0.9", "row 21: the probabilities sum"),
    ],
)
def test_a_bad_row_is_named(cli, row, message):
    Path("p.csv").write_text("label,p_a,p_b\n" + "a,0.6,0.4\nb,0.3,0.7\n" * 10 + row)
    assert message in cli("evaluate", "p.csv", code=1).err

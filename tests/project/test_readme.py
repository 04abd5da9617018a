"""The README shows what its examples really give, with the model that it names."""

import json
import re

import pytest

import semkernel as sk
from tests.cli.conftest import cli  # noqa: F401
from tests.conftest import ROOT
from tests.project.test_docs import examples

README = ROOT / "README.md"


@pytest.mark.hub
def test_the_outputs_and_the_first_table_are_real(capsys):
    blocks = examples(README, substitutes={})
    code, names = "".join(text for language, text in blocks if language == "python"), {}
    exec(code, names)
    assert capsys.readouterr().out.splitlines() == re.findall(r"^print.*  # (.*)", code, re.M)

    header, _, before, after = re.findall(r"^\| (.*) \|$", README.read_text(), re.M)[:4]
    text, *labels = header.replace('"', "").split(" | ")
    constrained = sk.Classifier(names["name"], labels, method="constrained")
    for row, classifier in ((before, constrained), (after, names["clf"])):
        shown = [float(cell.strip("*")) for cell in row.split(" | ")[1:]]
        assert classifier.predict_proba([text])[0] == pytest.approx(shown, abs=0.0051)
    votes = names["clf"].explain(text).votes
    voters = [each.token.strip().lower() for each in votes if each.label == "anger" and each.token]
    words = re.findall(r"`(\w+)`", after)
    assert words == [voter for voter in voters if voter != "anger"][:4]


@pytest.mark.hub
def test_the_default_model_classifies(cli):  # noqa: F811
    shown = cli("explain", "They lost my luggage again.", "--labels", "joy,anger,fear", "--json")
    assert json.loads(shown.out)["prediction"] == "anger"


def test_this_version_heads_the_changelog():
    heading = re.search(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.M)[1]
    assert heading == ("Unreleased" if "dev" in sk.__version__ else sk.__version__)

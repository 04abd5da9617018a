"""Answers that the labels' names say nothing about, so that only a probe can learn them."""

import json

import numpy as np
import pytest
import torch

import semkernel as sk
from semkernel.evaluation.methods import from_classifier
from tests.classifier.test_classifier import make
from tests.conftest import T5, load_model
from tests.samples import TEXTS

pytestmark = [pytest.mark.hub, pytest.mark.xdist_group("probe")]
NAMES = ["red", "blue"]
ROWS = [TEXTS[i] for i in np.random.default_rng(0).permutation(60)]
Y = [int(text.startswith(("She", "He"))) for text in ROWS]


@pytest.fixture(scope="module")
def probed():
    return make(T5, NAMES).fit([*ROWS[:40], ""], [*Y[:40], 0])


@pytest.fixture(scope="module")
def saved(probed, tmp_path_factory):
    probed.save(path := tmp_path_factory.mktemp("probe") / "c.json")
    return path


def test_it_learns_in_one_pass_and_leaves_the_model_alone(probed):
    model, classifier, rows = load_model(T5)[0], make(T5, NAMES), []
    before = torch.nn.utils.parameters_to_vector(model.parameters())
    with model.encoder.register_forward_hook(lambda _, __, out: rows.append(len(out[0]))):
        classifier.fit(ROWS[:20], Y[:20])
    assert sum(rows) == 2 * 20
    assert torch.equal(torch.nn.utils.parameters_to_vector(model.parameters()), before)

    assert classifier.fit(ROWS[:40], Y[:40], probe=False).question.correction.probe is None
    with_it, without = (
        sk.metrics.brier(each.predict_proba(ROWS[40:]), Y[40:]) for each in (probed, classifier)
    )
    assert with_it < 0.5 * without


def test_the_published_methods_get_none():
    assert (
        make(T5, NAMES, method="constrained").fit(ROWS[:20], Y[:20]).question.correction.probe
        is None
    )


def test_it_is_saved_and_a_row_does_not_depend_on_its_block(probed, saved, monkeypatch):
    texts = ["", None, *ROWS[-3:]]
    expected = probed.predict_proba(texts)
    assert np.isnan(expected).all(1).tolist() == [True, True, False, False, False]
    monkeypatch.setattr("semkernel.engine.core._PROMPTS_AT_ONCE", 4)
    loaded = sk.Classifier.load(saved, model=load_model(T5)[0])
    np.testing.assert_allclose(loaded.predict_proba(texts), expected, atol=1e-4)
    assert "then corrected by Probe(" in str(loaded.explain(ROWS[-1]))
    scored = from_classifier(loaded, ROWS, Y)
    np.testing.assert_allclose(scored.probs["saved"][-3:], expected[2:], atol=1e-4)


def test_a_saved_probe_refuses_a_server_before_calling_it(saved):
    with pytest.raises(ValueError, match=r"holds a probe.*probe=False"):
        sk.Classifier.load(saved, server="http://127.0.0.1:1")


@pytest.mark.parametrize(
    "damage", [{"weights": []}, {"biases": [0]}, {"scale": "x"}, {"biases": [None, 0]}], ids=str
)
def test_a_damaged_probe_is_refused(saved, damage, tmp_path):
    content = json.loads(saved.read_text())
    content["correction"]["probe"] |= damage
    (tmp_path / "c.json").write_text(json.dumps(content))
    with pytest.raises(ValueError, match="is damaged"):
        sk.Classifier.load(tmp_path / "c.json")

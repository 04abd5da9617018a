"""What a release saved opens, and gives the results that it gave then."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import semkernel as sk
from tests.cli.conftest import cli  # noqa: F401
from tests.released.record import TRAIN
from tests.released.test_interface import RELEASE
from tests.samples import TEXTS, answered_file
from tests.training.tiny import make_trainer


def from_state_dict():
    prepared = sk.SemanticSoftmax(torch.eye(200), range(34), k=20, tau=0.6)
    prepared.load_state_dict(torch.load(RELEASE / "state_dict.pt"))
    return prepared


def from_pickle():
    return pickle.loads((RELEASE / "prepared.pickle").read_bytes())


@pytest.mark.parametrize("reopen", [from_state_dict, from_pickle])
def test_the_prepared_form(reopen):
    expected = torch.load(RELEASE / "vote.pt")
    found = reopen().vote(expected.pop("logits"))
    torch.testing.assert_close(found._asdict(), expected)


@pytest.mark.hub
@pytest.mark.parametrize("fitted_with", ["answers", "shares", "multi_label"])
def test_a_classifier(fitted_with):
    expected = json.loads((RELEASE / "probs.json").read_text())[fitted_with]
    classifier = sk.Classifier.load(RELEASE / f"classifier-{fitted_with}.json")
    np.testing.assert_allclose(classifier.predict_proba(TEXTS[-3:]), expected, atol=1e-4)


def test_a_checkpoint_from_the_middle_of_an_epoch(tmp_path):
    trainer = make_trainer(tmp_path, dropout=0)
    trainer.train(resume_from_checkpoint=str(RELEASE / "checkpoint-7"))
    expected = torch.load(RELEASE / "last_layer.pt")
    torch.testing.assert_close(trainer.model.classifier.state_dict(), expected, atol=1e-4, rtol=0)


@pytest.mark.hub
def test_the_command_recognises_its_unfinished_run(cli):  # noqa: F811
    answered_file(Path("in.csv"))
    Path("model/checkpoints").mkdir(parents=True)
    shutil.copy(RELEASE / "run.json", "model/checkpoints")
    said = cli(*TRAIN, "--resume").err
    assert "Training with platt_binning_top" in said
    assert "Saved the model" in said

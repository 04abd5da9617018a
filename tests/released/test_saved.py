"""What a release saved opens, and gives the results that it gave then."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import semkernel as sk
from semkernel.training import CalibrationLoss
from tests.cli.conftest import cli  # noqa: F401
from tests.conftest import load_model
from tests.released.record import TRAIN, new_rows, pinning_trainer
from tests.samples import answered_file
from tests.training.tiny import make_trainer

FIRST, SECOND = RELEASES = [Path(__file__).with_name(name) for name in ("0fcafdb", "0fc9a41")]
CLASSIFIERS = [path for release in RELEASES for path in sorted(release.glob("classifier-*.json"))]


def from_state_dict(release):
    prepared = sk.SemanticSoftmax(torch.eye(200), range(34), k=20, tau=0.6)
    prepared.load_state_dict(torch.load(release / "state_dict.pt"))
    return prepared


def from_pickle(release):
    return pickle.loads((release / "prepared.pickle").read_bytes())


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
@pytest.mark.parametrize("reopen", [from_state_dict, from_pickle])
def test_the_prepared_form(reopen, release):
    expected = torch.load(release / "vote.pt")
    found = reopen(release).vote(expected.pop("logits"))
    torch.testing.assert_close(found._asdict(), expected)


def test_the_other_modules():
    blank = {
        "linear": sk.LinearSemanticSoftmax(torch.randn(200, 16), range(5)),
        "paper": CalibrationLoss("platt_binning"),
        "pinned": CalibrationLoss("platt_binning_pinned"),
    }
    for name, (pickled, state, inputs, expected) in torch.load(SECOND / "modules.pt").items():
        blank[name].load_state_dict(state)
        for module in (pickle.loads(pickled), blank[name]):
            torch.testing.assert_close(module(*inputs), expected)


@pytest.mark.hub
@pytest.mark.filterwarnings("ignore:the model put only")
@pytest.mark.parametrize("path", CLASSIFIERS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_classifier_also_once_saved_again(path, tmp_path):
    name = path.stem.removeprefix("classifier-")
    expected = json.loads(path.with_name("probs.json").read_text())[name]
    model, tokenizer = load_model(json.loads(path.read_text())["model"])
    opened = sk.Classifier.load(path, model=model, tokenizer=tokenizer)
    opened.save(again := tmp_path / "again.json")
    for classifier in (opened, sk.Classifier.load(again, model=model, tokenizer=tokenizer)):
        np.testing.assert_allclose(classifier.predict_proba(new_rows(name)), expected, atol=1e-4)
        assert (classifier.error_bound is not None) == (name == "bound")


def assert_ends_as_it_did(trainer, checkpoint):
    trainer.train(resume_from_checkpoint=str(checkpoint))
    expected = torch.load(checkpoint.with_name("last_layer.pt"))
    torch.testing.assert_close(trainer.model.classifier.state_dict(), expected, atol=1e-4, rtol=0)


def test_a_checkpoint_of_the_papers_method(tmp_path):
    trainer = make_trainer(tmp_path, dropout=0, calibration="platt_binning")
    assert_ends_as_it_did(trainer, FIRST / "checkpoint-7")


def test_a_checkpoint_with_pinned_targets(tmp_path):
    assert_ends_as_it_did(pinning_trainer(tmp_path), SECOND / "checkpoint-12")


@pytest.mark.hub
@pytest.mark.parametrize(
    ("release", "flags"), [(FIRST, ["--calibration", "platt_binning_top"]), (SECOND, [])]
)
def test_the_command_recognises_its_unfinished_run(cli, release, flags):  # noqa: F811
    answered_file(Path("in.csv"))
    Path("model/checkpoints").mkdir(parents=True)
    shutil.copy(release / "run.json", "model/checkpoints")
    if flags:
        assert f"it began with {' '.join(flags)}" in cli(*TRAIN, "--resume", code=1).err
    assert "Saved the model" in cli(*TRAIN, "--resume", *flags).err

"""Records what a release offers and saves. Its files are never written again.

With the release's `semkernel` package first on the path, from the repository's root:
    python -P -m tests.released.record tests/released/COMMIT
"""

import contextlib
import json
import pickle
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch

import semkernel as sk
from semkernel.cli.app import main
from tests.conftest import T5
from tests.released import interface
from tests.samples import ANSWERS, LABELS, TEXTS, answered_file
from tests.training.tiny import make_trainer

TRAIN = ["train", "in.csv", "-o", "model", "--epochs", "0.2", "--encoding", "utf-8"]


def write_json(path, content):
    """A line for each entry."""
    lines = (f" {json.dumps(name)}: {json.dumps(value)}" for name, value in content.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record_prepared_form(folder):
    torch.manual_seed(0)
    logits, ids = 3 * torch.randn(4, 200), [[0, 1], *range(2, 35)]  # two tiles of labels
    prepared = sk.SemanticSoftmax(torch.randn(200, 16), ids, k=20, tau=0.6)
    torch.save(prepared.state_dict(), folder / "state_dict.pt")
    (folder / "prepared.pickle").write_bytes(pickle.dumps(prepared))
    torch.save({"logits": logits, **prepared.vote(logits)._asdict()}, folder / "vote.pt")


def record_classifiers(folder):
    texts, answers = TEXTS[:24], ANSWERS[:24]
    fitted = {
        "answers": sk.Classifier(T5, LABELS, examples=[("Hooray", "joy")]).fit(texts, answers),
        "shares": sk.Classifier(T5, LABELS).fit(texts, class_shares=[5, 3, 2]),
        "multi_label": sk.Classifier(T5, LABELS, multi_label=True).fit(texts, answers),
    }
    for name, classifier in fitted.items():
        classifier.save(folder / f"classifier-{name}.json")
    probs = {name: each.predict_proba(TEXTS[-3:]).tolist() for name, each in fitted.items()}
    write_json(folder / "probs.json", probs)


def record_training(folder):
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        trainer = make_trainer(
            ".", dropout=0, arguments={"save_steps": 7, "save_strategy": "steps"}
        )
        trainer.train()
        unread = shutil.ignore_patterns("training_args.bin")
        shutil.copytree("checkpoint-7", folder / "checkpoint-7", ignore=unread)
        torch.save(trainer.model.classifier.state_dict(), folder / "last_layer.pt")

        answered_file(Path("in.csv"))
        stop = mock.patch.object(type(trainer), "training_step", side_effect=KeyboardInterrupt)
        with stop, contextlib.suppress(SystemExit):
            main(TRAIN)
        shutil.copy("model/checkpoints/run.json", folder)


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    folder.mkdir()
    write_json(folder / "names.json", interface.python_interface())
    write_json(folder / "flags.json", interface.flags())
    record_prepared_form(folder)
    record_classifiers(folder)
    record_training(folder)

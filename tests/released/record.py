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
from semkernel.training.loss import PINNED, CalibrationLoss
from tests.conftest import SMOL, T5
from tests.released import interface
from tests.samples import ANSWERS, LABELS, TEXTS, answered_file
from tests.training.tiny import NOISY, make_trainer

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


def record_other_modules(folder):
    torch.manual_seed(0)
    hidden, logits, y = torch.randn(4, 16), 3 * torch.randn(60, 3), torch.randint(3, (60,))
    linear = sk.LinearSemanticSoftmax(torch.randn(200, 16), range(5), tau=0.4, softcap=30.0)
    losses = {"paper": CalibrationLoss("platt_binning"), "pinned": CalibrationLoss(PINNED)}
    for loss in losses.values():
        loss.refresh(logits, y)
    losses["pinned"].pin(logits)
    calls = {"linear": (linear, (hidden,))}
    calls |= {name: (loss, (logits, y, torch.arange(60))) for name, loss in losses.items()}
    recorded = {
        name: (pickle.dumps(module), module.state_dict(), inputs, module(*inputs))
        for name, (module, inputs) in calls.items()
    }
    torch.save(recorded, folder / "modules.pt")


def record_classifiers(folder):
    texts, answers = TEXTS[:24], ANSWERS[:24]
    described = {"descriptions": {0: "Glad"}, "system": "Be brief.", "columns": ["to", "text"]}
    numbered = dict(enumerate(LABELS))
    braces = ["{text}\n{label} {Customer's note} {a, b} One of {labels}?", "{text}\nMood:"]
    fitted = {
        "answers": sk.Classifier(T5, LABELS, examples=[("Hooray", "joy")]).fit(texts, answers),
        "shares": sk.Classifier(T5, LABELS).fit(texts, class_shares=[5, 3, 2]),
        "multi_label": sk.Classifier(T5, LABELS, multi_label=True).fit(texts, answers),
        "chat": sk.Classifier(SMOL, LABELS, tau=0.3).fit(texts, answers, probe=False),
        "braces": sk.Classifier(T5, LABELS, template=braces),
        "bound": sk.Classifier(T5, numbered, **described).fit(
            as_records(TEXTS[:57]), list(map(LABELS.index, ANSWERS[:57])), max_error=0.4
        ),
    }
    probs = {}
    for name, classifier in fitted.items():
        classifier.save(folder / f"classifier-{name}.json")
        probs[name] = classifier.predict_proba(new_rows(name)).tolist()
    write_json(folder / "probs.json", probs)


def as_records(texts):
    return [{"to": "us", "text": t, "label": "x", "Customer's note": "Hi"} for t in texts]


def new_rows(name):
    return as_records(TEXTS[-3:]) if name in ("braces", "bound") else TEXTS[-3:]


def pinning_trainer(folder, **arguments):
    """Its targets are pinned after step 10, of 15."""
    options = {"calibration": PINNED, "held_out_dataset": NOISY}
    trainer = make_trainer(folder, dropout=0, arguments=arguments, **options)
    model, ids = trainer.model.eval(), torch.stack([row["input_ids"] for row in NOISY])
    model.classifier.bias.data -= model(ids).logits.mean(0)  # or it would answer one class
    return trainer


def record_training(folder):
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        trainer = pinning_trainer(".", save_steps=12, save_strategy="steps")
        trainer.train()
        assert trainer.calibration.pinned is not None
        unread = shutil.ignore_patterns("training_args.bin")
        shutil.copytree("checkpoint-12", folder / "checkpoint-12", ignore=unread)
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
    record_other_modules(folder)
    record_classifiers(folder)
    record_training(folder)

import copy
import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import transformers

from semkernel._utils.splits import group_of
from semkernel.training import finetuning
from semkernel.training.trainer import CalibratedTrainer
from tests.generation import tiny
from tests.models.families import model_of
from tests.samples import ANSWERS, EXAMPLE_FILE, TEXTS, answered_file, read_csv, write_csv

OPTIONS = ["-o", "model", "--epochs", "3", "--batch-size", "8", "--learning-rate", "2e-4"]


@pytest.mark.hub
def test_an_interrupted_training_ends_in_a_model_that_a_pipeline_opens(cli, monkeypatch):
    command = ["train", answered_file(Path("in.csv")), *OPTIONS, "--test", EXAMPLE_FILE]
    step = CalibratedTrainer.training_step

    def stop_in_the_second_epoch(self, *arguments):
        if self.state.epoch > 1.3:
            raise KeyboardInterrupt
        return step(self, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(CalibratedTrainer, "training_step", stop_in_the_second_epoch)
        cli(*command, code=130)
    assert "--resume goes on" in cli(*command, code=1).err
    assert "have changed" in cli(*command, "--resume", "--seed", "1", code=1).err
    said = cli(*command, "--resume").err
    assert "held-out rows" in said
    assert "warning" not in said

    pipeline = transformers.pipeline("text-classification", "model", device="cpu")
    rows = read_csv(Path("model/test_predictions.csv"))
    for row, answer in zip(rows, pipeline([row["text"] for row in rows]), strict=True):
        assert (row["prediction"], float(row["confidence"])) == (
            answer["label"],
            pytest.approx(answer["score"], abs=1e-4),
        )
    figures = json.loads(
        cli("evaluate", "model/test_predictions.csv", "--json", "-", "--resamples", "10").out
    )
    assert figures["methods"]["given"]["accuracy"]["value"] > 0.6
    assert "not empty" in cli(*command, code=1).err


@pytest.mark.parametrize(
    ("answers", "message"),
    [
        (ANSWERS[:10], "at least 20 different texts"),
        (["joy"] * 30, "at least two classes"),
        ([*ANSWERS[:30], "envy"], "'envy' has 1"),
    ],
)
def test_too_little_to_train_on(cli, answers, message):
    write_csv(Path("in.csv"), [["text", "label"], *zip(TEXTS, answers, strict=False)])
    assert message in cli("train", "in.csv", *OPTIONS, code=1).err
    assert not Path("model").exists()


@pytest.fixture
def train_tiny(cli):
    """Trains a small random model on 200 texts that tell nothing, so it can only collapse."""
    tokenizer = tiny.tokenizer()
    sizes = {"hidden_size": 12, "intermediate_size": 8, "num_hidden_layers": 1}
    transformers.BertModel(
        transformers.BertConfig(vocab_size=len(tokenizer), **sizes)
    ).save_pretrained("base")
    tokenizer.save_pretrained("base")
    y = np.random.default_rng(0).permutation(list("aaab") * 50)
    write_csv(Path("in.csv"), [["text", "label"], *((f"joy {n}", a) for n, a in enumerate(y))])
    return lambda *options, **how: (
        cli("train", "in.csv", "-m", "base", "-o", "model", *options, **how).err
    )


@pytest.mark.parametrize(
    ("options", "method", "distance", "n_held"),
    [
        ("", "platt_binning_pinned", "kl", 40),
        ("--weight 0.5 --bins 5", "platt_binning_pinned", "kl", 40),
        ("--calibration platt_binning_top", "platt_binning_top", "squared", 0),
        ("--calibration poscal --distance kl", "poscal", "kl", 0),
        ("--refresh-every 3", "platt_binning_pinned", "kl", 40),
        ("--calibration temperature", None, None, 40),
        ("--calibration none", None, None, 0),
    ],
)
def test_what_the_options_choose(train_tiny, options, method, distance, n_held):
    with mock.patch.object(
        CalibratedTrainer, "train", autospec=True, side_effect=CalibratedTrainer.train
    ) as train:
        said = train_tiny("--epochs", "0.2", *options.split())
    trainer = train.call_args.args[0]
    loss = trainer.calibration
    assert ((loss.method, loss.distance) if loss.weight else (None, None)) == (method, distance)
    assert (len(trainer.train_dataset), len(trainer.held_out_dataset or ())) == (
        200 - n_held,
        n_held,
    )
    assert ("Temperature" in said) == bool(n_held)


def test_no_copy_of_a_held_out_text_is_trained_on_and_cuts_are_counted(train_tiny):
    rows = [[row["text"], row["label"]] for row in read_csv(Path("in.csv"))]
    copies = [[f" {text.upper()}!", answer] for text, answer in rows]
    write_csv(Path("in.csv"), [["text", "label"], *rows, *copies, ["joy " * 99, "a"]])
    with mock.patch.object(
        finetuning.FineTuning, "trainer", autospec=True, side_effect=finetuning.FineTuning.trainer
    ) as made:
        said = train_tiny("--epochs", "0.1", "--max-length", "32", "--test", "in.csv")
    split = made.call_args.args[1]
    assert len(split.held_texts) == 40
    assert not set(map(group_of, split.held_texts)) & set(map(group_of, split.texts))
    assert "1 of 401 texts are cut to 32 tokens" in said
    assert read_csv(Path("model/test_predictions.csv"))[-1]["prediction_note"] == "truncated"


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ("", "raise --epochs from 3"),
        ("--learning-rate 0.01", "Lower --learning-rate from 0.01"),
        ("--calibration platt_binning --distance kl", "Lower --weight from 1"),
    ],
)
def test_a_collapse_is_named_with_the_setting_to_change(train_tiny, options, remedy):
    said = train_tiny(*options.split())
    assert "collapsed to one class" in said
    assert remedy in said
    assert Path("model/model.safetensors").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--distance squared", "leave out --distance"),
        ("--refresh-rows 9", "takes no refresh_rows"),
        ("--learning-rate 1e30", "training diverged"),
    ],
)
def test_options_that_cannot_work(train_tiny, options, message):
    assert message in train_tiny(*options.split(), code=1)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_a_multimodal_model_without_a_pad_token_trains_on_text(cli, family):
    model, tokenizer = copy.deepcopy((model_of(family), tiny.tokenizer()))
    tokenizer.pad_token = model.config.text_config.pad_token_id = None
    model.save_pretrained("base")
    tokenizer.save_pretrained("base")
    write_csv(Path("in.csv"), [["text", "label"], *((f"joy {i}", f"{i % 2}.0") for i in range(20))])
    cli("train", "in.csv", "-m", "base", "-o", "model", "--epochs", "1", "--labels", "1,0")
    assert transformers.AutoConfig.from_pretrained("model").id2label == {0: "1", 1: "0"}

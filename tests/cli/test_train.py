import copy
import json
from pathlib import Path

import pytest
import transformers

from semkernel.training.trainer import CalibratedTrainer
from tests.generation import tiny
from tests.models.families import model_of
from tests.samples import ANSWERS, EXAMPLE_FILE, TEXTS, answered_file, read_csv, write_csv

OPTIONS = ["-o", "model", "--epochs", "3", "--batch-size", "8", "--learning-rate", "2e-4"]


@pytest.mark.hub
@pytest.mark.parametrize("calibration", ["platt_binning", "temperature"])
def test_an_interrupted_training_ends_in_a_model_that_a_pipeline_opens(
    cli, monkeypatch, calibration
):
    command = ["train", answered_file(Path("in.csv")), *OPTIONS, "--test", EXAMPLE_FILE]
    command += ["--calibration", calibration]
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
    cli(*command, "--resume")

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
        (ANSWERS[:10], "at least 20 rows"),
        (["joy"] * 30, "at least two classes"),
        ([*ANSWERS[:30], "envy"], "'envy' has 1"),
    ],
)
def test_too_little_to_train_on(cli, answers, message):
    write_csv(Path("in.csv"), [["text", "label"], *zip(TEXTS, answers, strict=False)])
    assert message in cli("train", "in.csv", *OPTIONS, code=1).err
    assert not Path("model").exists()


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_a_multimodal_model_without_a_pad_token_trains_on_text(cli, family):
    model, tokenizer = copy.deepcopy((model_of(family), tiny.tokenizer()))
    tokenizer.pad_token = model.config.text_config.pad_token_id = None
    model.save_pretrained("base")
    tokenizer.save_pretrained("base")
    write_csv(Path("in.csv"), [["text", "label"], *((f"joy {i}", f"{i % 2}.0") for i in range(20))])
    cli("train", "in.csv", "-m", "base", "-o", "model", "--epochs", "1", "--labels", "1,0")
    assert transformers.AutoConfig.from_pretrained("model").id2label == {0: "1", 1: "0"}

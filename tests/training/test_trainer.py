import os
import subprocess
import sys

import pytest
import torch
from transformers import Trainer

from semkernel.training import CalibrationLoss
from semkernel.training.loss import METHODS
from tests.training.tiny import ROWS, frozen_targets, make_trainer, weights


@pytest.mark.parametrize("method", METHODS)
def test_a_weight_of_zero_is_the_plain_trainer(tmp_path, method):
    plain = weights(make_trainer(tmp_path, Trainer))
    assert torch.equal(
        weights(make_trainer(tmp_path, calibration=CalibrationLoss(method, weight=0))), plain
    )
    # Refreshing disturbs neither dropout nor the order of the rows.
    faint = weights(make_trainer(tmp_path, calibration=CalibrationLoss(method, weight=1e-9)))
    torch.testing.assert_close(faint, plain)
    assert (weights(make_trainer(tmp_path, calibration=method)) - plain).abs().max() > 1e-4


def test_accumulation_equals_one_large_batch(tmp_path):
    split = {"per_device_train_batch_size": 5, "gradient_accumulation_steps": 4}
    whole = weights(make_trainer(tmp_path, dropout=0))
    torch.testing.assert_close(weights(make_trainer(tmp_path, dropout=0, arguments=split)), whole)


def test_evaluation_reaches_neither_the_targets_nor_the_weights(tmp_path):
    arguments = {"eval_strategy": "steps", "eval_steps": 2}
    wrong = [row | {"labels": 0} for row in ROWS]
    trainer = make_trainer(tmp_path, dropout=0, arguments=arguments, eval_dataset=wrong)
    assert torch.equal(weights(trainer), weights(make_trainer(tmp_path, dropout=0)))
    logits = torch.tensor(trainer.predict(wrong).predictions)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(
        -logits.log_softmax(1)[:, 0].mean().item(), 1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize("step", [3, 5, 7, 10])
@pytest.mark.parametrize("options", [{}, {"refresh_every": 3, "refresh_rows": 50}], ids=str)
def test_a_resumed_run_matches_an_unbroken_one(tmp_path, step, options):
    arguments = {"save_strategy": "steps", "save_steps": step}
    arguments |= {"restore_callback_states_from_checkpoint": True}
    first, second = (
        weights(
            make_trainer(
                tmp_path,
                arguments=arguments,
                calibration=CalibrationLoss(**{"method": "platt_binning"} | options),
            ),
            checkpoint,
        )
        for checkpoint in (None, tmp_path / f"checkpoint-{step}")
    )
    assert torch.equal(first, second)


def test_mixed_precision(tmp_path):
    half = weights(make_trainer(tmp_path, arguments={"bf16": True}))
    torch.testing.assert_close(half, weights(make_trainer(tmp_path)), atol=0.02, rtol=0)


@pytest.mark.slow
def test_two_processes_fit_the_same_targets_as_one(tmp_path):
    shared = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    shared |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.training.tiny", tmp_path],
            env=os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank},
        )
        for rank in "01"
    ]
    assert [process.wait(600) for process in processes] == [0, 0]
    alone = frozen_targets(tmp_path)[0]
    assert alone["values"].shape == (3, 10)
    assert alone["pinned"].shape == (100, 3)
    for rank in "01":
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), alone)

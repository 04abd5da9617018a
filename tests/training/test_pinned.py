"""Pinned targets, in the loss and in the trainer."""

import math

import numpy as np
import pytest
import torch
from transformers import Trainer

import semkernel as sk
from semkernel.training import CalibratedTrainer, CalibrationLoss
from semkernel.training.loss import PINNED
from tests.released import interface
from tests.test_metrics import sample
from tests.training.tiny import NOISY, ROWS, make_trainer, weights


def pinned_to(probs, **options):
    held, y = sample(0, sharpen=2)
    loss = CalibrationLoss(PINNED, **options)
    loss.refresh(torch.tensor(held).log(), torch.tensor(y))
    loss.pin(torch.tensor(probs).log())
    return loss


def pinning(folder, weight=1.0, **options):
    options = {"held_out_dataset": NOISY} | options
    return make_trainer(folder, calibration=CalibrationLoss(PINNED, weight=weight), **options)


def test_the_loss_the_trainer_and_the_command_have_it_as_their_default(tmp_path):
    plain = make_trainer(tmp_path, Trainer)
    assert CalibratedTrainer(plain.model, plain.args).calibration.method == PINNED
    assert CalibrationLoss().method == interface.flags()["train --calibration"] == PINNED


def test_the_targets_are_the_top_label_calibrators_output():
    probs = sample(1, 50, sharpen=2)[0]
    calibrator = sk.calibration.PlattBinning(top_label=True).fit(*sample(0, sharpen=2))
    np.testing.assert_allclose(pinned_to(probs).pinned, calibrator.transform(probs), atol=1e-6)


def test_each_row_is_pulled_toward_its_own_target():
    loss = pinned_to(sample(1, 50, sharpen=2)[0], weight=0.5)
    logits, rows = torch.zeros(3, 4, requires_grad=True), torch.tensor([7, 2, 30])
    penalty = loss.penalty(logits, torch.tensor([0, 1, -100]), rows)
    penalty.backward()
    q = loss.pinned[[7, 2]]
    assert penalty.item() == pytest.approx(0.5 * (math.log(4) + (q * q.log()).sum(1).mean()))
    torch.testing.assert_close(logits.grad, torch.cat([0.5 * (0.25 - q) / 2, torch.zeros(1, 4)]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_saturated_rows_in_mixed_precision(dtype):
    loss = pinned_to([[1.0, 0, 0, 0]])
    logits = torch.tensor([[-6e4, 6e4, 0, 0]], dtype=dtype, requires_grad=True)
    loss(logits, torch.tensor([0]), torch.tensor([0])).backward()
    assert logits.grad.isfinite().all()


def test_steps_out_of_order_are_refused():
    logits, y = torch.zeros(2, 4), torch.tensor([0, 1])
    with pytest.raises(ValueError, match="needs `rows`"):  # at once, and not when it pins
        CalibrationLoss(PINNED)(logits, y)
    with pytest.raises(ValueError, match="a refresh on held-out rows first"):
        CalibrationLoss(PINNED).pin(logits)
    with pytest.raises(ValueError, match="pinned 4 classes, got 2"):
        pinned_to([[0.25] * 4] * 2)(logits[:, :2], y, y)


def test_it_is_due_from_the_second_epoch_until_it_is_pinned():
    loss = CalibrationLoss(PINNED)
    assert [loss.is_due(0, epoch) for epoch in (0, 1, 2, 2.5, 3)] == [0, 0, 1, 0, 1]
    assert not pinned_to([[0.25] * 4]).is_due(0, 4)


def test_the_trainer_equals_a_loop_written_by_hand(tmp_path):
    """Batches are shuffled, so this also shows that each row meets its own target."""
    arguments = {"per_device_train_batch_size": 100, "lr_scheduler_type": "constant"}
    trainer = pinning(tmp_path, dropout=0, arguments=arguments | {"num_train_epochs": 5})
    trainer.train()

    model, loss = make_trainer(tmp_path, dropout=0).model, CalibrationLoss(PINNED)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    ids = torch.stack([row["input_ids"] for row in ROWS])
    y, held_y = (torch.tensor([row["labels"] for row in rows]) for rows in (ROWS, NOISY))
    for epoch in range(5):
        if epoch == 2:
            loss.refresh(model(ids).logits, held_y)
            loss.pin(model(ids).logits)
        optimizer.zero_grad()
        loss(model(ids).logits, y, torch.arange(100)).backward()
        optimizer.step()
    probs = model(ids).logits.detach().softmax(1)
    fitted = sk.calibration.Temperature().fit(probs, held_y)
    assert trainer.temperature == pytest.approx(fitted.temperature_, rel=1e-3)
    found = trainer.model(ids).logits * trainer.temperature
    torch.testing.assert_close(found, model(ids).logits, atol=1e-4, rtol=0)


def test_a_model_that_is_not_overconfident_trains_plainly(tmp_path):
    arguments = {"learning_rate": 1e-4}
    plain = make_trainer(tmp_path, Trainer, arguments=arguments)
    plain.train()
    logits = torch.tensor(plain.predict(ROWS).predictions)
    agreed = [row | {"labels": int(z.argmax())} for row, z in zip(ROWS, logits, strict=True)]
    trainer = pinning(tmp_path, held_out_dataset=agreed, arguments=arguments)
    trainer.train()
    assert trainer.calibration.pinned is None
    assert trainer.temperature < 1
    found = torch.tensor(trainer.predict(ROWS).predictions)
    torch.testing.assert_close(found * trainer.temperature, logits)


def test_rows_that_it_holds_out_itself_are_never_trained_on(tmp_path):
    trainer, seen = pinning(tmp_path, held_out_dataset=None), {True: set(), False: set()}
    trainer.calibration.weight = 0  # or pinning would score the training rows too

    def record(model, _, inputs):
        seen[model.training].update(map(tuple, inputs["input_ids"].tolist()))

    trainer.model.register_forward_pre_hook(record, with_kwargs=True)
    trainer.train()
    assert (len(seen[True]), len(seen[False]), len(seen[True] | seen[False])) == (80, 20, 100)
    assert (trainer.train_dataset, trainer.held_out_dataset) == (ROWS, None)


@pytest.mark.parametrize("step", [7, 10, 12, 15], ids=["before", "at", "after", "end"])
def test_a_run_resumed_around_the_pinning_matches_an_unbroken_one(tmp_path, step):
    arguments = {"save_strategy": "steps", "save_steps": step}
    first, second = (pinning(tmp_path, arguments=arguments) for _ in range(2))
    unbroken = weights(first)
    assert first.calibration.pinned is not None
    assert torch.equal(weights(second, tmp_path / f"checkpoint-{step}"), unbroken)


def test_copies_stay_on_one_side_except_in_a_run_that_began_without_that(tmp_path):
    def sides(checkpoint=None):
        arguments = {"save_strategy": "epoch", "num_train_epochs": 1 + bool(checkpoint)}
        trainer = make_trainer(
            tmp_path, arguments=arguments, calibration=PINNED, train_dataset=ROWS * 2
        )
        found = []
        trainer._scale_temperature = lambda: found.extend(
            [trainer.train_dataset.chosen, trainer.held_out_dataset.indices]
        )
        trainer.train(checkpoint)
        return found

    kept, held = sides()
    assert (len(kept), len(held)) == (160, 20)
    assert not {row % 100 for row in kept} & set(held)
    assert sides(checkpoint := str(tmp_path / "checkpoint-8")) == [kept, held]
    (tmp_path / "checkpoint-8" / "held_out_by_text").unlink()  # as 0.2.0 wrote it
    assert sides(checkpoint)[1] == np.random.default_rng(42).permutation(200)[:40].tolist()


def test_targets_for_other_rows_are_refused(tmp_path):
    pinning(tmp_path, arguments={"save_strategy": "steps", "save_steps": 12}).train()
    with pytest.raises(ValueError, match="targets for 100 rows, not 90"):
        weights(pinning(tmp_path, train_dataset=ROWS[:90]), tmp_path / "checkpoint-12")


def test_accumulation_workers_and_evaluation_change_nothing(tmp_path):
    arguments = {"per_device_train_batch_size": 5, "gradient_accumulation_steps": 4}
    arguments |= {"dataloader_num_workers": 1, "eval_strategy": "epoch"}
    found = weights(pinning(tmp_path, dropout=0, arguments=arguments, eval_dataset=ROWS[:8]))
    torch.testing.assert_close(found, weights(pinning(tmp_path, dropout=0)))


def test_a_stream_or_too_few_rows_are_refused(tmp_path):
    with pytest.raises(ValueError, match="cannot take a stream"):
        pinning(tmp_path, train_dataset=iter(ROWS), arguments={"max_steps": 3})
    with pytest.raises(ValueError, match="no rows to hold out"):
        pinning(tmp_path, train_dataset=ROWS[:4], held_out_dataset=None).train()


def test_a_head_that_cannot_take_the_temperature_is_left_alone(tmp_path):
    trainer = pinning(tmp_path, arguments={"learning_rate": 0, "num_train_epochs": 1})
    trainer.model.classifier = torch.nn.Sequential(trainer.model.classifier, torch.nn.LayerNorm(3))
    before = trainer.model.classifier[0].weight.clone()
    with pytest.warns(sk.SemkernelWarning, match="no temperature was folded in; divide them by"):
        trainer.train()
    assert trainer.temperature is None
    assert torch.equal(trainer.model.classifier[0].weight, before)

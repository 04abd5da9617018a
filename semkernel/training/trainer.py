"""A transformers `Trainer` with the calibration loss."""

import itertools
from collections.abc import Callable, Sized
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate.utils import gather_object
from torch import Tensor
from transformers import Trainer, TrainerCallback

from semkernel._utils.iteration import chunks
from semkernel._utils.private.transformers import TrainerInternals
from semkernel.training.loss import CalibrationLoss, Method

STATE_FILE = "calibration_loss.pt"


class _Scored(NamedTuple):
    number: int  # of the batch, which puts the processes' shares back in order
    logits: Tensor
    labels: Tensor


class CalibratedTrainer(TrainerInternals, Trainer):
    """A transformers `Trainer` that adds the calibration penalty, and refreshes its targets.

    The penalty is added to whatever loss `Trainer` would use, in training only, so `eval_loss`
    stays comparable with a plain run's. Checkpoints hold the targets.

    Args:
        args, kwargs: `Trainer`'s.
        calibration: a `CalibrationLoss`, or the name of its method.

    Raises:
        ValueError: the data set is a stream, and `refresh_rows` or `refresh_every` is not set.

    Example:
        >>> import transformers as hf
        >>> from semkernel.training import CalibratedTrainer
        >>> config = hf.BertConfig(vocab_size=9, hidden_size=12, num_hidden_layers=1)
        >>> model = hf.BertForSequenceClassification(config)
        >>> CalibratedTrainer(model, hf.TrainingArguments("out"), calibration="poscal").calibration
        CalibrationLoss('poscal', weight=1.0, bins=10, distance='squared')
    """

    model: Any

    def __init__(
        self, *args: Any, calibration: Method | CalibrationLoss = "platt_binning", **kwargs: Any
    ) -> None:
        if not isinstance(calibration, CalibrationLoss):
            calibration = CalibrationLoss(calibration)
        self.calibration = calibration
        super().__init__(*args, **kwargs)
        # Classifiers take **kwargs yet return a mean, which `Trainer` would then not divide by the
        # accumulation steps.
        self.model_accepts_loss_kwargs = False
        is_stream = self.train_dataset is not None and not isinstance(self.train_dataset, Sized)
        if is_stream and None in (self.calibration.refresh_rows, self.calibration.refresh_every):
            raise ValueError("for a streamed train_dataset, set refresh_rows and refresh_every")
        self.add_callback(_BeforeEachStep(self._refresh_if_due))

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """`Trainer`'s loss, plus the penalty if the model is training. `Trainer` calls this.

        Args:
            model: one that gives logits `[B, C]`.
            inputs: a batch, with `labels` `[B]`.
            return_outputs, num_items_in_batch: as for `Trainer.compute_loss`.

        Returns:
            The scalar loss, or with `return_outputs` that and the model's outputs.

        Raises:
            ValueError: in training, `labels` is not one class number for each row.

        Example:
            >>> import torch, transformers as hf
            >>> from semkernel.training import CalibratedTrainer
            >>> config = hf.BertConfig(vocab_size=9, hidden_size=12, num_hidden_layers=1)
            >>> model = hf.BertForSequenceClassification(config)
            >>> trainer = CalibratedTrainer(model, hf.TrainingArguments("out", use_cpu=True))
            >>> batch = {"input_ids": torch.tensor([[1, 2]]), "labels": torch.tensor([0])}
            >>> trainer.compute_loss(model, batch).shape
            torch.Size([])
        """
        labels = inputs.get("labels")
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        if model.training:
            if labels is None or labels.dim() != 1 or labels.is_floating_point():
                raise ValueError(
                    "CalibratedTrainer needs `labels` with one class number for each row"
                )
            penalty = self.calibration.penalty(_logits_of(outputs), labels)
            if self.compute_loss_func is not None:  # that loss comes already divided
                penalty = penalty / self.current_gradient_accumulation_steps
            loss = loss + penalty
        return (loss, outputs) if return_outputs else loss

    def _refresh_if_due(self) -> None:
        """Before a step, not after: a run resumed from any checkpoint then does the same."""
        if not self.calibration.is_due(self.state.global_step, self.state.epoch or 0):
            return
        batches = list(self._refresh_batches())
        rank, n_ranks = self.args.process_index, self.args.world_size
        # Sharded weights need every process to run every batch.
        shared_out = not (self.is_fsdp_enabled or self.is_deepspeed_enabled)
        self.model.eval()
        with torch.random.fork_rng(devices=[]):
            own = [
                self._score(i, b)
                for i, b in enumerate(batches)
                if i % n_ranks == rank or not shared_out
            ]
        self.model.train()
        scored = sorted(gather_object(own) if shared_out else own, key=lambda each: each.number)
        logits, labels = [each.logits for each in scored], [each.labels for each in scored]
        self.calibration.refresh(torch.cat(logits), torch.cat(labels))

    def _refresh_batches(self) -> Any:
        """Lists of row numbers, or for a stream of the rows themselves."""
        dataset: Any = self.train_dataset
        if isinstance(dataset, torch.utils.data.IterableDataset) or not isinstance(dataset, Sized):
            rows: Any = itertools.islice(dataset, self.calibration.refresh_rows)
        else:
            rows = self.calibration.rows_to_refresh(len(dataset), self.args.seed)
        return chunks(rows, self.args.per_device_eval_batch_size)

    @torch.no_grad()
    def _score(self, number: int, batch: list[Any]) -> _Scored:
        dataset: Any = self.train_dataset
        rows = [dataset[row] if isinstance(row, int) else row for row in batch]
        inputs = self._inputs_for(rows)
        with self.compute_loss_context_manager():
            logits = _logits_of(self.model(**inputs))
        return _Scored(number, logits.float().cpu(), inputs["labels"].cpu())

    def _save_own_state(self, checkpoint: Path) -> None:
        if self.args.should_save:
            torch.save(self.calibration.state_dict(), checkpoint / STATE_FILE)

    def _load_own_state(self, checkpoint: Path) -> None:
        if (path := checkpoint / STATE_FILE).exists():
            self.calibration.load_state_dict(torch.load(path, "cpu", weights_only=True))

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Train, with no targets but those of a checkpoint that is resumed.

        Args:
            args, kwargs: as for `Trainer.train`, such as `resume_from_checkpoint`.

        Returns:
            `Trainer`'s `TrainOutput`.

        Example:
            >>> import transformers as hf
            >>> from semkernel.training import CalibratedTrainer
            >>> config = hf.BertConfig(vocab_size=9, hidden_size=12, num_hidden_layers=1)
            >>> model = hf.BertForSequenceClassification(config)
            >>> rows = [{"input_ids": [i], "labels": i % 2} for i in range(8)]
            >>> arguments = hf.TrainingArguments("out", num_train_epochs=2, save_strategy="no")
            >>> trainer = CalibratedTrainer(model, arguments, train_dataset=rows)
            >>> trainer.remove_callback(hf.ProgressCallback)
            >>> trainer.train().global_step
            2
        """
        self.calibration.reset()  # targets from an earlier run are of another model
        return super().train(*args, **kwargs)


class _BeforeEachStep(TrainerCallback):
    """It holds no state, so resuming has nothing of it to rebuild."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._action()


def _logits_of(outputs: Any) -> Tensor:
    logits: Tensor = outputs["logits"] if isinstance(outputs, dict) else outputs[1]
    return logits

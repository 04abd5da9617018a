"""A transformers `Trainer` with the calibration loss."""

import functools
import itertools
import warnings
from collections.abc import Callable, Hashable, Iterable, Sized
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.utils import gather_object, send_to_device
from torch import Tensor
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from semkernel._utils import splits
from semkernel._utils.iteration import chunks
from semkernel._utils.splits import Groups
from semkernel.errors import InputError, SemkernelWarning
from semkernel.training import held_out
from semkernel.training.loss import IGNORE_INDEX, PINNED, CalibrationLoss, Method
from semkernel.training.numbering import ROW, KeepingNumbers, NumberedRows

STATE_FILE, BY_TEXT_FILE = "calibration_loss.pt", "held_out_by_text"


class _Evaluated(NamedTuple):
    logits: Tensor
    labels: Tensor


class CalibratedTrainer(Trainer):
    """A transformers `Trainer` that adds the calibration penalty, and refreshes its targets.

    The penalty is added to whatever loss `Trainer` would use, in training only, so `eval_loss`
    stays comparable with a plain run's. Checkpoints hold the targets.

    Args:
        args, kwargs: `Trainer`'s.
        calibration: a `CalibrationLoss`, or the name of its method.
        held_out_dataset: rows that are not trained on. Pinned targets are calibrated on them, and
            with any method so is a temperature, which `train` folds into the model's last layer as
            it ends. Without them the pinned method holds out about a tenth of `train_dataset`,
            and trains on no copy of those rows.

    Attributes:
        temperature: the one folded in, or None.

    Raises:
        ValueError: the data set is a stream, and the method is the pinned one, or `refresh_rows`
            or `refresh_every` is not set.

    Examples:
        >>> import transformers as hf
        >>> from semkernel.training import CalibratedTrainer
        >>> config = hf.BertConfig(vocab_size=9, hidden_size=12, num_hidden_layers=1)
        >>> model = hf.BertForSequenceClassification(config)
        >>> rows = [{"input_ids": [i], "labels": i % 2} for i in range(8)]
        >>> arguments = hf.TrainingArguments("out", num_train_epochs=2, save_strategy="no")
        >>> trainer = CalibratedTrainer(model, arguments, train_dataset=rows)
        >>> trainer.remove_callback(hf.ProgressCallback)
        >>> trainer.train().global_step, trainer.temperature > 0
        (2, True)
    """

    model: Any
    _splits_by_text = True

    def __init__(
        self,
        *args: Any,
        calibration: Method | CalibrationLoss = PINNED,
        held_out_dataset: Any = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(calibration, CalibrationLoss):
            calibration = CalibrationLoss(calibration)
        self.calibration, self.held_out_dataset = calibration, held_out_dataset
        self.temperature: float | None = None
        super().__init__(*args, **kwargs)
        # Classifiers take **kwargs yet return a mean, which `Trainer` would then not divide by the
        # accumulation steps.
        self.model_accepts_loss_kwargs = False
        dataset = self.train_dataset
        if dataset is not None and _is_stream(dataset) and calibration.method == PINNED:
            raise ValueError(f"{PINNED} keeps a target for each row, so it cannot take a stream")
        is_endless = dataset is not None and not isinstance(dataset, Sized)
        if is_endless and None in (self.calibration.refresh_rows, self.calibration.refresh_every):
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
        """
        labels, rows = inputs.get("labels"), inputs.pop(ROW, None)
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        if model.training:
            if labels is None or labels.dim() != 1 or labels.is_floating_point():
                raise ValueError(
                    "CalibratedTrainer needs `labels` with one class number for each row"
                )
            penalty = self.calibration.penalty(_logits_of(outputs), labels, rows)
            if self.compute_loss_func is not None:  # that loss comes already divided
                penalty = penalty / self.current_gradient_accumulation_steps
            loss = loss + penalty
        return (loss, outputs) if return_outputs else loss

    def _refresh_if_due(self) -> None:
        """Refreshes the targets, if it is time.

        This runs before a step, not after, so that a run resumed from any checkpoint does the same.
        """
        loss = self.calibration
        if not loss.is_due(self.state.global_step, self.state.epoch or 0):
            return
        if loss.method != PINNED:
            loss.refresh(*self._score(self._rows_to_refresh()))
        else:
            loss.refresh(*self._score(self.held_out_dataset))
            if loss.is_overconfident:
                loss.pin(self._score(self.train_dataset).logits)
        self.model.train()

    def _rows_to_refresh(self) -> Iterable[Any]:
        dataset: Any = self.train_dataset
        if _is_stream(dataset):
            return itertools.islice(dataset, self.calibration.refresh_rows)
        chosen = self.calibration.rows_to_refresh(len(dataset), self.args.seed)
        return torch.utils.data.Subset(dataset, chosen)  # type: ignore[return-value]

    def _score(self, dataset: Any) -> _Evaluated:
        """Gives every process a data set's logits and labels. The model is left in eval mode."""
        is_stream = _is_stream(dataset)
        size = self.args.per_device_eval_batch_size
        batches = chunks(dataset if is_stream else range(len(dataset)), size)
        # Sharded weights need every process to run every batch.
        shared_out = not (self.is_fsdp_enabled or self.is_deepspeed_enabled)
        self.model.eval()
        with torch.random.fork_rng(devices=[]):
            own = [
                (number, self._score_batch(batch if is_stream else [dataset[i] for i in batch]))
                for number, batch in enumerate(batches)
                if number % self.args.world_size == self.args.process_index or not shared_out
            ]
        in_order = [scored for _, scored in sorted(gather_object(own) if shared_out else own)]
        logits, labels = map(torch.cat, zip(*in_order, strict=True))
        if logits.isnan().any():
            raise InputError("training diverged, as the logits are NaN; lower the learning rate")
        return _Evaluated(logits, labels)

    @torch.no_grad()
    def _score_batch(self, rows: list[Any]) -> _Evaluated:
        inputs = send_to_device(dict(KeepingNumbers(self._collate)(rows)), self.args.device)
        inputs.pop(ROW, None)
        with self.compute_loss_context_manager():
            logits = _logits_of(self.model(**inputs))
        return _Evaluated(logits.float().cpu(), inputs["labels"].cpu())

    def _hold_out_and_number(self, checkpoint: Any) -> None:
        """Holds rows out unless some were given, and numbers the rest for their pinned targets."""
        dataset: Any = self.train_dataset
        kept = list(range(len(dataset)))
        if self.held_out_dataset is None:
            groups: Groups = [_text_of(dataset[row], row) for row in kept]
            if checkpoint and (Path(checkpoint) / STATE_FILE).exists():
                # A resumed run keeps its split, and 0.2.0 split by row.
                self._splits_by_text = (Path(checkpoint) / BY_TEXT_FILE).exists()
            groups = groups if self._splits_by_text else kept
            fold = splits.hold_out(groups, held_out.size_for(len(set(groups))), self.args.seed)
            self.held_out_dataset = torch.utils.data.Subset(dataset, fold.held.tolist())
            kept = sorted(fold.fit.tolist())
        self.train_dataset = NumberedRows(dataset, kept)

    def _scale_temperature(self) -> None:
        """Fits a temperature on the held-out rows, and folds it into the last layer."""
        logits, labels = self._score(self.held_out_dataset)
        counted = labels != IGNORE_INDEX
        probs, y = logits[counted].double().softmax(-1).numpy(), labels[counted].numpy()
        temperature = held_out.fit_temperature(probs, y)
        few = list(itertools.islice(self.held_out_dataset, min(len(labels), 8)))
        if held_out.fold_temperature(self.model, temperature, lambda: self._score(few).logits):
            self.temperature = temperature
        else:
            warnings.warn(
                "this model's logits do not come from its last linear layer, so no temperature was "
                f"folded in; divide them by {temperature:.3g}",
                SemkernelWarning,
                stacklevel=3,
            )

    @functools.cached_property
    def _collate(self) -> Callable[[list[Any]], Any]:
        """`Trainer`'s collator for plain rows, which drops the columns that the model lacks."""
        rows: Any = [{"input_ids": [0], self.args.length_column_name: 1}]
        return self.get_test_dataloader(rows).collate_fn

    def get_train_dataloader(self) -> Any:
        """Build `Trainer`'s data loader. With pinned targets, batches hold their rows' numbers.

        Returns:
            The data loader.
        """
        if not isinstance(self.train_dataset, NumberedRows):
            return super().get_train_dataloader()
        given = self.data_collator, self.args.remove_unused_columns
        try:
            self.data_collator = KeepingNumbers(self._collate)
            self.args.remove_unused_columns = False  # `_collate` does, once the numbers are safe
            return super().get_train_dataloader()
        finally:
            self.data_collator, self.args.remove_unused_columns = given

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """Save the model, and in a checkpoint the targets too, before it counts as whole.

        Args:
            output_dir, args, kwargs: as for `Trainer.save_model`.
        """
        super().save_model(output_dir, *args, **kwargs)
        folder = Path(output_dir or "")
        is_checkpoint = folder.name == f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
        if is_checkpoint and self.args.should_save and not self.args.save_only_model:
            torch.save(self.calibration.state_dict(), folder / STATE_FILE)
            if self._splits_by_text:
                (folder / BY_TEXT_FILE).touch()

    def _load_own_state(self, checkpoint: Path) -> None:
        if (path := checkpoint / STATE_FILE).exists():
            self.calibration.load_state_dict(torch.load(path, "cpu", weights_only=True))
        pinned, dataset = self.calibration.pinned, self.train_dataset
        if pinned is not None and isinstance(dataset, Sized) and len(pinned) != len(dataset):
            raise ValueError(f"{checkpoint} has targets for {len(pinned)} rows, not {len(dataset)}")

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Train, with no targets but those of a checkpoint that is resumed.

        If rows are held out, a temperature is then folded into the model. Checkpoints lack it, so
        save the model afterwards.

        Args:
            args, kwargs: as for `Trainer.train`, such as `resume_from_checkpoint`.

        Returns:
            `Trainer`'s `TrainOutput`.

        Raises:
            ValueError: there are no rows to hold out, or training has diverged.
        """
        self.calibration.reset()  # targets from an earlier run are of another model
        self._splits_by_text = True
        self.temperature, given = None, (self.train_dataset, self.held_out_dataset)
        checkpoint = args[0] if args else kwargs.get("resume_from_checkpoint")
        if checkpoint is True:
            checkpoint = get_last_checkpoint(self.args.output_dir)
        vars(self).pop("_collate", None)  # the collator may have been replaced since the last run
        try:
            if self.calibration.method == PINNED and self.train_dataset is not None:
                self._hold_out_and_number(checkpoint)
            if checkpoint:
                self._load_own_state(Path(checkpoint))
            if isinstance(self.held_out_dataset, Sized) and not len(self.held_out_dataset):
                raise ValueError(
                    "no rows to hold out: give 5 different ones or more, or held_out_dataset"
                )
            output = super().train(*args, **kwargs)
            if self.held_out_dataset is not None:
                self._scale_temperature()
            return output
        finally:
            self.train_dataset, self.held_out_dataset = given


class _BeforeEachStep(TrainerCallback):
    """Calls a function before each step. It holds no state that resuming would have to rebuild."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._action()


def _text_of(row: Any, number: int) -> Hashable:
    """Gives a key that copies of a text share. A row without a text is like no other."""
    if isinstance(text := row.get("text"), str) and "input_ids" not in row:
        return splits.group_of(text)
    return hash(tuple(np.ravel(row["input_ids"]).tolist())) if "input_ids" in row else (number,)


def _is_stream(dataset: Any) -> bool:
    return isinstance(dataset, torch.utils.data.IterableDataset) or not isinstance(dataset, Sized)


def _logits_of(outputs: Any) -> Tensor:
    logits: Tensor = outputs["logits"] if isinstance(outputs, dict) else outputs[1]
    return logits

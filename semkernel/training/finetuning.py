"""Fine-tuning a text classifier from texts and class numbers."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from transformers.trainer_callback import PrinterCallback

from semkernel._utils import splits
from semkernel._utils.arrays import Floats
from semkernel._utils.splits import Groups
from semkernel.engine import legibility
from semkernel.errors import InputError
from semkernel.models import architecture, loading
from semkernel.training import held_out
from semkernel.training.loss import PINNED, CalibrationLoss
from semkernel.training.trainer import CalibratedTrainer

MIN_ROWS, MIN_ROWS_PER_CLASS = 20, 5


@dataclass(frozen=True)
class Schedule:
    """The settings of a training run."""

    epochs: float = 3
    batch_size: int = 32
    learning_rate: float = 5e-5
    max_length: int = 128
    seed: int = 0


class Split(NamedTuple):
    """The rows to train on, and the rows held out."""

    texts: list[str]
    held_texts: list[str]
    y: list[int]
    held_y: list[int]


def check_classes(groups: Groups, y: Sequence[int], names: Sequence[str]) -> None:
    """Refuses too few rows. Copies of a text count once."""
    counts, n = Counter(label for _, label in set(zip(groups, y, strict=True))), len(set(groups))
    if n < MIN_ROWS:
        raise InputError(
            f"training needs at least {MIN_ROWS} different texts with answers, got {n}"
        )
    if len(counts) < 2:
        raise InputError(f"every answer is {names[y[0]]!r}; training needs at least two classes")
    if small := [
        f"{n!r} has {counts[i]}" for i, n in enumerate(names) if counts[i] < MIN_ROWS_PER_CLASS
    ]:
        raise InputError(
            f"each class needs at least {MIN_ROWS_PER_CLASS} texts, but {', '.join(small[:5])}; "
            "add rows, or merge or drop such classes"
        )


def hold_out(
    texts: Sequence[str], y: Sequence[int], groups: Groups, calibration: str, seed: int
) -> Split:
    """Splits off the texts that this calibration needs, if any, with each class's share of them."""
    n = len(set(groups))
    sizes = {PINNED: held_out.size_for(n), "temperature": min(n // 5, 1000)}
    if calibration not in sizes:
        return Split(list(texts), [], list(y), [])
    fit, held = splits.hold_out(groups, max(sizes[calibration], len(set(y))), seed, y)
    return Split(
        [texts[i] for i in fit], [texts[i] for i in held], [y[i] for i in fit], [y[i] for i in held]
    )


class FineTuning:
    """A pretrained encoder with a new head for some labels, and its tokenizer."""

    def __init__(
        self, model: str, names: Sequence[str], schedule: Schedule, trust_remote_code: bool = False
    ) -> None:
        transformers.set_seed(schedule.seed)
        self.schedule = schedule
        self.tokenizer = loading.tokenizer_for(model, None, trust_remote_code)
        with loading.reporting_failure(f"the model {model!r}"):
            self.model = transformers.AutoModelForSequenceClassification.from_pretrained(
                model,
                id2label=dict(enumerate(names)),
                label2id={name: index for index, name in enumerate(names)},
                problem_type="single_label_classification",
                ignore_mismatched_sizes=True,  # an earlier head for other labels
                dtype=torch.float32,
                trust_remote_code=trust_remote_code,
            )
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token
        for config in (self.model.config, self.model.config.get_text_config()):
            config.pad_token_id = self.tokenizer.pad_token_id
        context = architecture.context(self.model) or schedule.max_length
        # Saved with the tokenizer, so that a pipeline cuts texts where training did.
        self.tokenizer.model_max_length = min(
            schedule.max_length, self.tokenizer.model_max_length, context
        )

    def trainer(
        self,
        split: Split,
        loss: CalibrationLoss,
        folder: Path,
        **arguments: Any,
    ) -> CalibratedTrainer:
        """`arguments` go to `TrainingArguments`."""
        has_gpu = torch.cuda.is_available()
        defaults: dict[str, Any] = {
            "num_train_epochs": self.schedule.epochs,
            "per_device_train_batch_size": self.schedule.batch_size,
            "per_device_eval_batch_size": 2 * self.schedule.batch_size,
            "learning_rate": self.schedule.learning_rate,
            "seed": self.schedule.seed,
            "warmup_steps": 0.1,
            "weight_decay": 0.01,
            "bf16": has_gpu and torch.cuda.is_bf16_supported(including_emulation=False),
            "dataloader_pin_memory": has_gpu,
            "remove_unused_columns": False,  # Qwen3.5 takes `labels` without naming them
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }
        trainer = CalibratedTrainer(
            self.model,
            transformers.TrainingArguments(str(folder), **defaults | arguments),
            train_dataset=self._labelled(split.texts, split.y),
            held_out_dataset=self._labelled(split.held_texts, split.held_y) or None,
            processing_class=self.tokenizer,
            calibration=loss,
        )
        trainer.remove_callback(PrinterCallback)
        return trainer

    @torch.no_grad()
    def predict_proba(self, texts: Sequence[str]) -> Floats:
        self.model.eval()
        rows, size = self._encode(texts), 2 * self.schedule.batch_size
        order = np.argsort([len(row["input_ids"]) for row in rows])
        probs = np.empty((len(rows), self.model.config.num_labels))
        for start in range(0, len(rows), size):
            chosen = order[start : start + size]
            batch = self.tokenizer.pad([rows[i] for i in chosen], return_tensors="pt")
            logits = self.model(**batch.to(self.model.device)).logits
            probs[chosen] = logits.cpu().double().softmax(-1).numpy()
        return probs

    def notes_on(self, texts: Sequence[str]) -> tuple[Any, Floats]:
        """Tells of each text whether it is cut, and the share that the tokenizer loses."""
        whole = self._encode(texts, truncation=False)
        is_cut = [len(row["input_ids"]) > self.tokenizer.model_max_length for row in whole]
        lost = [legibility.lost_share(self.tokenizer, text) for text in texts]
        return np.array(is_cut, dtype=bool), np.array(lost)

    def collapsed_to(self, texts: Sequence[str], y: Sequence[int]) -> int | None:
        """The class that nearly every row gets, if there is one; judged on at most 1,000 rows."""
        chosen = np.random.default_rng(0).permutation(len(y))[:1000]
        probs = self.predict_proba([texts[i] for i in chosen])
        return held_out.collapsed_to(probs, np.take(y, chosen))

    def _labelled(self, texts: Sequence[str], y: Sequence[int]) -> list[dict[str, Any]]:
        return [row | {"labels": label} for row, label in zip(self._encode(texts), y, strict=True)]

    def _encode(self, texts: Sequence[str], truncation: bool = True) -> list[dict[str, Any]]:
        # A "[SEP]" in a text stays text.
        options = {"truncation": truncation, "split_special_tokens": True, "verbose": False}
        return [
            dict(self.tokenizer(text.encode(errors="replace").decode(), **options))
            for text in texts
        ]

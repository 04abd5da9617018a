"""Fine-tuning a text classifier from texts and class numbers."""

import json
import shutil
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
from semkernel._utils.progress import Progress
from semkernel._utils.splits import Groups
from semkernel.classifier.core import Classifier
from semkernel.classifier.fitted_texts import TRAINED_ON_FILE, FittedTexts, training_texts
from semkernel.engine import legibility
from semkernel.engine.classification import BareText
from semkernel.engine.records import Layout, Record, own_words
from semkernel.errors import InputError
from semkernel.models import architecture, loading
from semkernel.models.classes import CONFIG_KEY, Provenance, is_nli
from semkernel.scoring.labels import LabelSet, stored_value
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
        self,
        model: str,
        names: Sequence[str],
        schedule: Schedule,
        trust_remote_code: bool = False,
        multi_label: bool = False,
    ) -> None:
        transformers.set_seed(schedule.seed)
        self.schedule, self._learnt_before = schedule, training_texts(model)
        self.tokenizer = loading.tokenizer_for(model, None, trust_remote_code)
        with loading.reporting_failure(f"the model {model!r}"):
            self.model = transformers.AutoModelForSequenceClassification.from_pretrained(
                model,
                id2label=dict(enumerate(names)),
                label2id={name: index for index, name in enumerate(names)},
                problem_type=f"{'multi' if multi_label else 'single'}_label_classification",
                ignore_mismatched_sizes=True,  # an earlier head for other labels
                dtype=torch.float32,
                trust_remote_code=trust_remote_code,
            )
        vars(self.model.config).pop(CONFIG_KEY, None)  # that of an earlier training
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token
        for config in (self.model.config, self.model.config.get_text_config()):
            config.pad_token_id = self.tokenizer.pad_token_id
        context = architecture.context(self.model) or schedule.max_length
        # Saved with the tokenizer, so that a pipeline cuts texts where training did.
        self.tokenizer.model_max_length = min(
            schedule.max_length, self.tokenizer.model_max_length, context
        )
        # As the engine will show them to the model.
        self._encode = BareText(
            self.tokenizer, self.tokenizer.model_max_length, is_nli(names)
        ).encode

    def arguments(
        self, folder: Path, use_cpu: bool = False, **further: Any
    ) -> transformers.TrainingArguments:
        """Builds the `TrainingArguments` for the schedule. `further` overrides any of them."""
        has_gpu = torch.cuda.is_available() and not use_cpu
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
        return transformers.TrainingArguments(str(folder), use_cpu=use_cpu, **defaults | further)

    def trainer(
        self, split: Split, loss: CalibrationLoss, folder: Path, **arguments: Any
    ) -> CalibratedTrainer:
        """Builds the trainer for a split. `arguments` go to `TrainingArguments`."""
        trainer = CalibratedTrainer(
            self.model,
            self.arguments(folder, **arguments),
            train_dataset=self.labelled(split.texts, split.y),
            held_out_dataset=self.labelled(split.held_texts, split.held_y) or None,
            processing_class=self.tokenizer,
            calibration=loss,
        )
        trainer.remove_callback(PrinterCallback)
        return trainer

    def labelled(self, texts: Sequence[str], y: Sequence[Any]) -> list[dict[str, Any]]:
        """Tokenises texts, and pairs each with its target, as rows for a `Trainer`."""
        encoded = map(self._encode, Layout().texts(texts))
        return [
            {"input_ids": x.ids, "labels": label} | ({"token_type_ids": x.types} if x.types else {})
            for x, label in zip(encoded, y, strict=True)
        ]

    def classifier(self) -> Classifier:
        """Puts the model, as it is now, on the engine."""
        return Classifier(self.model, tokenizer=self.tokenizer)

    def check_texts(self, texts: Sequence[str], option: str) -> tuple[Floats, list[str]]:
        """Gives the share of each text that the tokenizer loses, and remarks on losses and cuts.

        It refuses if most texts are illegible, and names the `option` that chooses the model.
        """
        texts, remarks = Layout().texts(texts), []
        lost = np.array([legibility.lost_share(self.tokenizer, own_words(x)) for x in texts])
        if n_illegible := (lost > legibility.ILLEGIBLE).sum():
            remarks.append(
                f"there are no tokens for most of {n_illegible:,} of {len(texts):,} texts"
            )
            if 2 * n_illegible > len(texts):
                raise InputError(f"{remarks[0]}; name a multilingual encoder with {option}")
        if n_cut := sum(self._encode(text).truncated for text in texts):
            most = self.tokenizer.model_max_length
            remarks.append(f"{n_cut:,} of {len(texts):,} texts are cut to {most:,} tokens")
        return lost, remarks

    def collapsed_to(self, texts: Sequence[str], y: Sequence[int]) -> int | None:
        """The class that nearly every row gets, if there is one; judged on at most 1,000 rows."""
        chosen = np.random.default_rng(0).permutation(len(y))[:1000]
        probs = self.classifier().classify([texts[i] for i in chosen]).probs
        is_scored = ~np.isnan(probs[:, 0])
        return held_out.collapsed_to(probs[is_scored], np.take(y, chosen)[is_scored])

    def save(
        self,
        folder: Path,
        texts: Sequence[str],
        labels: LabelSet,
        other: str | None = None,
        inherited: Sequence[FittedTexts | None] = (),
    ) -> None:
        """Writes a transformers folder, with what the engine should know of its training.

        `texts` are those that it saw, and `inherited` those whose answers its teacher knew.
        """
        learnt = FittedTexts.of(texts).including([self._learnt_before, *inherited])
        values = dict(zip(labels.names, map(stored_value, labels.values), strict=True))
        provenance = Provenance(
            values={name: value for name, value in values.items() if not isinstance(value, str)},
            other=other,
            columns=next((list(text.shown) for text in texts if isinstance(text, Record)), []),
        )
        self.tokenizer.save_pretrained(folder)
        (folder / TRAINED_ON_FILE).write_text(json.dumps(vars(learnt)))
        setattr(self.model.config, CONFIG_KEY, provenance.model_dump())
        self.model.save_pretrained(folder)
        delattr(self.model.config, CONFIG_KEY)
        # safetensors writes for the owner alone, whatever the umask.
        for weights in folder.glob("*.safetensors"):
            shutil.copymode(folder / "config.json", weights)


class Reporter(transformers.TrainerCallback):
    """Reports after each step the further share of the training that is done."""

    def __init__(self, step: Progress) -> None:
        self._step, self._done = step, 0.0

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._step((done := state.global_step / state.max_steps) - self._done)
        self._done = done

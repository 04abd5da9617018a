"""The student's part of distilling: fine-tuning an encoder on probabilities."""

import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from scipy.optimize import minimize_scalar
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from transformers.trainer_callback import PrinterCallback

from semkernel._utils.arrays import Floats
from semkernel._utils.progress import Progress
from semkernel.errors import InputError
from semkernel.models.forward import evaluating
from semkernel.models.output_head import last_layer
from semkernel.training import held_out
from semkernel.training.finetuning import FineTuning, Reporter

_LAST_LAYER_RATE = 5e-3  # it starts at random, and with many labels learns too slowly at the rest's
_LAYERS_KEPT = 0, 1, 3, 5  # without the last, it learns far worse
_LOG_TEMPERATURES = -math.log(2), math.log(10)  # a few easy rows must not sharpen it without end


def shrink(model: Any) -> None:
    """Keeps four of the default encoder's six layers, which learn about as well as all."""
    layers = model.base_model.encoder.layer
    model.base_model.encoder.layer = torch.nn.ModuleList(layers[each] for each in _LAYERS_KEPT)
    model.config.num_hidden_layers = len(_LAYERS_KEPT)


def train(
    tuning: FineTuning, texts: Sequence[str], targets: Floats, use_cpu: bool, step: Progress
) -> None:
    """Minimises the cross-entropy against each row's probabilities.

    Soft targets already keep the model from growing overconfident, so dropout, which takes much
    of a CPU's time, is turned off. The embeddings are frozen, so that the words which the sample
    lacks stay near those that it has.
    """
    model = tuning.model
    model.get_input_embeddings().requires_grad_(False)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
    layer = last_layer(model, targets.shape[1])
    last = list(layer.parameters()) if layer else []
    rest = [
        each for each in model.parameters() if each.requires_grad and id(each) not in map(id, last)
    ]
    groups: Any = [{"params": rest}, {"params": last, "lr": _LAST_LAYER_RATE}]
    with tempfile.TemporaryDirectory() as folder:
        by_length: dict[str, Any] = {"train_sampling_strategy": "group_by_length"}
        arguments = tuning.arguments(Path(folder), use_cpu, **by_length)
        # Several GPUs share a batch. With one each, a small sample would get too few steps.
        share = tuning.schedule.batch_size / max(1, arguments.n_gpu)
        arguments.per_device_train_batch_size = math.ceil(share)
        trainer = transformers.Trainer(
            model,
            arguments,
            train_dataset=tuning.labelled(texts, targets.tolist()),
            processing_class=tuning.tokenizer,
            compute_loss_func=lambda output, labels, **_: _loss(model, output.logits, labels),
            optimizers=(torch.optim.AdamW(groups, tuning.schedule.learning_rate, fused=True), None),
            callbacks=[Reporter(step)],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    tuning.model = trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)


def calibrate(tuning: FineTuning, texts: Sequence[str], targets: Floats) -> None:
    """Folds in the temperature that best fits some held-out rows' probabilities."""
    model, classifier = tuning.model, tuning.classifier()

    def logits_of(some: Sequence[str]) -> Tensor:
        probs = torch.from_numpy(classifier.classify(some, warn=False).probs)
        if classifier.definition.multi_label:
            return probs.logit(1e-12)
        return (logs := probs.clamp(min=1e-30).log()) - logs.mean(1, keepdim=True)

    if (logits := logits_of(texts)).isnan().any():
        raise InputError("training diverged, as the logits are NaN; lower the learning rate")
    best = minimize_scalar(
        lambda x: float(_loss(model, logits / math.exp(x), torch.from_numpy(targets))),
        bounds=_LOG_TEMPERATURES,
    )
    with evaluating(model):
        held_out.fold_temperature(model, math.exp(best.x), lambda: logits_of(texts[:8]))


def _loss(model: Any, logits: Tensor, targets: Tensor) -> Tensor:
    if model.config.problem_type == "multi_label_classification":
        return binary_cross_entropy_with_logits(logits, targets) * targets.shape[1]
    return cross_entropy(logits, targets)

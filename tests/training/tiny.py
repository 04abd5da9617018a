"""A small BERT and its data. As a program, it trains and saves each process's targets."""

import gc
import os
import sys

import torch
from transformers import BertConfig, BertForSequenceClassification, TrainingArguments

from semkernel.training import CalibratedTrainer
from semkernel.training.loss import PINNED

_TOKENS = torch.randint(30, (100, 6), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": ids, "labels": int(ids[1]) % 3, "note": "unused"} for ids in _TOKENS]
# Any model is overconfident on these, once it has learned a little.
NOISY = [row | {"labels": number % 3} for number, row in enumerate(ROWS)]


def weights(trainer, checkpoint=None):
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    return torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach()


def make_trainer(folder, kind=CalibratedTrainer, dropout=0.1, arguments=None, **options):
    torch.manual_seed(0)
    config = BertConfig(
        vocab_size=30,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_labels=3,
        initializer_range=0.3,
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
    )
    defaults = {
        "num_train_epochs": 3,
        "per_device_train_batch_size": 20,
        "learning_rate": 0.05,
        "optim": "sgd",  # Adam and clipping would hide a gradient of the wrong size
        "max_grad_norm": 0,
        "save_strategy": "no",
        "use_cpu": True,
        "disable_tqdm": True,
    }
    chosen = TrainingArguments(str(folder), **defaults | (arguments or {}))
    method = {"calibration": "platt_binning"} if kind is CalibratedTrainer else {}
    options = {"train_dataset": ROWS, **method} | options
    return kind(BertForSequenceClassification(config), chosen, **options)


def frozen_targets(folder, **arguments):
    """Those of the paper's method, and the pinned ones with their temperature."""
    arguments |= {"learning_rate": 0}
    paper = make_trainer(folder, arguments=arguments | {"num_train_epochs": 2})
    paper.train()
    pinning = make_trainer(folder, arguments=arguments, calibration=PINNED, held_out_dataset=NOISY)
    model = pinning.model.eval()
    model.classifier.bias.data -= model(_TOKENS).logits.mean(0)  # or it would answer one class
    pinning.train()
    curves = paper.calibration.state_dict()["_extra_state"]["curves"]
    pinned = {"pinned": pinning.calibration.pinned, "last": pinning.model.classifier.weight.data}
    return curves | pinned, paper.args.process_index


if __name__ == "__main__":
    meeting = f"file://{sys.argv[1]}/meeting"  # a TCP store would listen on every interface
    torch.distributed.init_process_group(
        "gloo", meeting, world_size=2, rank=int(os.environ["RANK"])
    )
    targets, rank = frozen_targets(sys.argv[1], ddp_backend="gloo")
    torch.save(targets, f"{sys.argv[1]}/{rank}.pt")
    # A Gloo thread that outlives the interpreter can abort the process. The threads end with the
    # group, which the trainers hold until they are collected.
    gc.collect()
    torch.distributed.destroy_process_group()

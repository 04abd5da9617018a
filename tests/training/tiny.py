"""A small BERT and its data. As a program, it trains and saves each process's targets."""

import os
import sys

import torch
from transformers import BertConfig, BertForSequenceClassification, TrainingArguments

from semkernel.training import CalibratedTrainer

_TOKENS = torch.randint(30, (100, 6), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": ids, "labels": int(ids[1]) % 3, "note": "unused"} for ids in _TOKENS]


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
    return kind(BertForSequenceClassification(config), chosen, train_dataset=ROWS, **options)


def frozen_targets(folder, **arguments):
    trainer = make_trainer(
        folder, arguments={"learning_rate": 0, "num_train_epochs": 2} | arguments
    )
    trainer.train()
    return trainer.calibration.state_dict()["_extra_state"]["curves"], trainer.args.process_index


if __name__ == "__main__":
    meeting = f"file://{sys.argv[1]}/meeting"  # a TCP store would listen on every interface
    torch.distributed.init_process_group(
        "gloo", meeting, world_size=2, rank=int(os.environ["RANK"])
    )
    targets, rank = frozen_targets(sys.argv[1], ddp_backend="gloo")
    torch.save(targets, f"{sys.argv[1]}/{rank}.pt")

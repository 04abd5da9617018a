"""What the calibration term adds to a training step, apart from refreshes."""

import statistics
import tempfile
import time
from pathlib import Path

import torch

from semkernel.training import CalibrationLoss
from semkernel.training.finetuning import FineTuning, Schedule, Split
from semkernel.training.loss import METHODS


def measure(
    model: str = "sentence-transformers/all-MiniLM-L6-v2", rounds: int = 40
) -> dict[str, float]:
    """Median seconds for forward, backward and update, on 32 rows of 32 tokens, in turns."""
    from transformers import Trainer

    tuning = FineTuning(model, ["a", "b", "c"], Schedule())
    with tempfile.TemporaryDirectory() as folder:
        trainers = {}
        for method in METHODS:
            loss = CalibrationLoss(method)
            loss.refresh(torch.randn(1000, 3), torch.randint(3, (1000,)))
            trainers[method] = tuning.trainer(Split([], [], [], []), loss, Path(folder))
        trainers["plain"] = Trainer(tuning.model, trainers[method].args)
    optimizer = torch.optim.AdamW(tuning.model.parameters(), lr=1e-6, fused=True)
    batch = {"input_ids": torch.randint(1000, (32, 32)), "labels": torch.randint(3, (32,))}
    seconds: dict[str, list[float]] = {name: [] for name in trainers}
    for _ in range(rounds):
        for name, trainer in trainers.items():
            trainer.current_gradient_accumulation_steps = 1
            start = time.perf_counter()
            loss = trainer.training_step(tuning.model, dict(batch))
            optimizer.step()
            optimizer.zero_grad()
            loss.item()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(each) for name, each in seconds.items()}


if __name__ == "__main__":
    medians = measure()
    for name, median in medians.items():
        print(f"{name:18} {1e3 * median:7.1f} ms  {median / medians['plain'] - 1:+.1%}")

"""What a model says about the labels, before any method turns it into probabilities."""

import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from semkernel.errors import SemkernelWarning
from semkernel.generation.paths import Extend, path_probabilities
from semkernel.generation.spellings import Spellings

LOW_LABEL_MASS = 0.05


class Evidence(NamedTuple):
    log_probs: Tensor  # [B, V] float32, of the answer's first token
    log_paths: Tensor  # [B, L] float32, of the spellings that are paths

    @classmethod
    def gather(
        cls, spellings: Spellings, logits: Tensor, extend: Extend, prune: float
    ) -> "Evidence":
        log_probs = logits.float().log_softmax(-1)
        paths = path_probabilities(spellings, log_probs, extend, prune)
        return cls(log_probs, paths.log().float().to(logits.device))


def checked_prune(prune: float) -> float:
    if not 0 <= prune < 1:
        raise ValueError(f"prune must lie in [0, 1), got {prune}")
    return prune


def warn_of_low_mass(label_mass: Tensor) -> None:
    mean = torch.nanmean(label_mass).item()
    if mean < LOW_LABEL_MASS:
        warnings.warn(
            f"the model put only {mean:.1%} of its probability on the labels, so the result says "
            "little; list the labels in the prompt, and end it where the label should begin",
            SemkernelWarning,
            stacklevel=3,
        )

"""What a model says about the labels, before any method turns it into probabilities."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from semkernel.scoring.paths import Extend, path_probabilities
from semkernel.scoring.spellings import Spellings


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

    def above_rank(self, rank: int) -> "Evidence":
        """What each first token has over the one of this rank, which is all that a server shows.

        Subtracting, and not just cutting, keeps two tokens that swap places from causing a jump.
        """
        probs = self.log_probs.exp()
        last = probs.topk(min(rank, probs.shape[1])).values[:, -1:]
        return Evidence((probs - last).relu().log(), torch.full_like(self.log_paths, -math.inf))


def checked_prune(prune: float) -> float:
    if not 0 <= prune < 1:
        raise ValueError(f"prune must lie in [0, 1), got {prune}")
    return prune

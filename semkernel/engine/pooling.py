"""Combining the answers to several prompts.

Probabilities are added, and not their logs, so that a label which one prompt misses is not lost.
Each function takes scores and gives `[prompts, N, L]`: the log of what each prompt adds to each
label, up to a factor for the row.
"""

import math

import torch
from torch import Tensor


def averaged(scores: Tensor) -> Tensor:
    """Weighs the prompts of `[prompts, N, L]` equally, but for one where no label got a vote."""
    scores = scores.double()
    return scores.log_softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), -math.inf)


def with_open(
    listed: Tensor, open_: Tensor, prior: Tensor, has_own_token: Tensor, weight: float
) -> Tensor:
    """Adds the open prompt, whose weight grows with its label mass and the listed one's doubt.

    Its scores are divided by `prior`, or the commonest word would win. A label without
    an own token keeps the listed prompt's share, and the others divide the rest.
    """
    listed = averaged(listed)
    doubt = (1 - (2 * listed).exp().sum(-1, keepdim=True)).clamp(min=0)  # Gini impurity
    bias = prior.log() - prior[has_own_token].log().mean()
    parts = torch.stack([listed, open_ - bias + (weight * doubt).log()])
    before = listed[:, has_own_token].logsumexp(1)
    after = parts[..., has_own_token].logsumexp((0, 2))
    parts[..., has_own_token] += (before - after).nan_to_num(0, neginf=-math.inf)[:, None]
    return parts

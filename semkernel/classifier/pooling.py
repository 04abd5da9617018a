"""Combining the answers to several prompts.

Probabilities are added, and not their logs, so that a label which one prompt misses is not lost.
Each function takes scores and gives `[prompts, N, L]`: the log of what each prompt adds to each
label, up to a factor for the row.
"""

import math

import torch
from torch import Tensor


def averaged(scores: Tensor) -> Tensor:
    """Every prompt of `[prompts, N, L]` has the same say, unless no label got a vote there."""
    scores = scores.double()
    return scores.log_softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), -math.inf)


def with_open(
    listed: Tensor, open_: Tensor, prior: Tensor, sayable: Tensor, weight: float
) -> Tensor:
    """The open prompt's say grows with its label mass, and with the listed prompt's doubt.

    Its scores are divided by `prior`, or the commonest word would win. A label that is not
    `sayable` in one token keeps the listed prompt's share, and the others divide the rest.
    """
    listed = averaged(listed)
    doubt = (1 - (2 * listed).exp().sum(-1, keepdim=True)).clamp(min=0)  # Gini impurity
    bias = prior.log() - prior[sayable].log().mean()
    parts = torch.stack([listed, open_ - bias + (weight * doubt).log()])
    before, after = listed[:, sayable].logsumexp(1), parts[..., sayable].logsumexp((0, 2))
    parts[..., sayable] += (before - after).nan_to_num(0, neginf=-math.inf)[:, None]
    return parts

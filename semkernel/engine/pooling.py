"""Combining what the listed prompts, the open prompt's vote and an encoder say.

Probabilities are added, and not their logs, so that a label which one of them misses is not lost.
Each function gives `[parts, N, L]`: the log of what each part adds to each label, up to a factor
for the row.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_LOG_ODDS_OF_OTHER = -1.0  # for a text that matches the labels as well as unrelated ones do


class Opinion(NamedTuple):
    """What the vote or an encoder says of N texts."""

    weighted: Tensor  # [N, L]: its probabilities, times its weight
    match: Tensor  # [N]: log-odds of some label fitting, beyond those for an unrelated text


def averaged(scores: Tensor) -> Tensor:
    """Weighs the prompts of `[prompts, N, L]` equally, but for one where no label got a vote."""
    scores = scores.double()
    return scores.log_softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), -math.inf)


def with_opinions(
    listed: Tensor, opinions: Sequence[Opinion], shortlists: Tensor | None, other: int | None
) -> Tensor:
    """Takes a weighted mean, in which the listed prompts have the weight 1 / (1 - top)².

    So a model that is sure of a label keeps it, and elsewhere the opinions decide. A prompt that
    lists only `shortlists`, `[N, n]`, divides the share that the opinions give those labels. With
    `other` there is a last part, for the chance that no label fits.
    """
    weighted = torch.stack([each.weighted for each in opinions]).double()
    is_listed = torch.ones_like(listed[0], dtype=torch.bool)
    if shortlists is not None:
        is_listed = (~is_listed).scatter(1, shortlists, True)
    unlisted = (weighted / weighted.sum((0, 2), keepdim=True)).where(~is_listed, 0)
    own = averaged(listed.where(is_listed, -math.inf)).exp() / len(listed)
    own = own * (1 - unlisted.sum((0, 2)))[:, None].clamp(min=0)
    doubt = 1 - (own.sum(0) + unlisted.sum(0)).amax(1, keepdim=True)
    parts = torch.cat([own, unlisted + doubt**2 * weighted])
    if other is not None:
        odds = (_LOG_ODDS_OF_OTHER - torch.stack([each.match for each in opinions]).sum(0)).exp()
        parts = torch.cat([parts, torch.zeros_like(parts[:1])])
        parts[-1, :, other] = odds * parts.sum((0, 2))
    return parts.log()

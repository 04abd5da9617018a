"""A ballot on the CPU in one call after the vote, from csrc/cpu/ballot.h."""

import functools
import math
import struct
from collections.abc import Callable

import torch
from torch import Tensor

from semkernel._utils.private.torch import is_plain_eager
from semkernel.backends import cpu
from semkernel.head import Vote
from semkernel.scoring.scorer import Reading, Scorer

_LAYOUT = struct.Struct("3q2dqd 4P 2q7P")  # `Ballot`


class NativeBallot:
    """`targets` is as in `Ballot`. All tensors are contiguous, and on the scorer's device."""

    def __init__(
        self,
        scorer: Scorer,
        path_ids: Tensor,
        discounts: Tensor,
        targets: Tensor | None,
        floor: float,
    ) -> None:
        recipe, own = scorer.recipe, scorer.own
        self._scorer, self._tensors = scorer, (own.padded, path_ids, discounts, targets)
        own_weight, log_cap = 1 - (recipe.tau or 0), math.log(recipe.cap or math.inf)
        self._sizes = (*own.ids.shape, len(path_ids))
        self._constants = (*self._sizes, own_weight, log_cap, recipe.centred, floor)

    def vote(self, scores: Tensor) -> Vote | None:
        """None for scores that it cannot take."""
        is_plain = is_plain_eager(scores) and not scores.requires_grad and scores.is_contiguous()
        if not (scores.is_cpu and scores.dtype == torch.float32 and is_plain and self._has_kernel):
            return None
        assert self._scorer.neighbours is not None
        return self._scorer.neighbours.vote(scores)

    def cast(
        self, scores: Tensor, vote: Vote, steered: Tensor, is_meant: Tensor | None
    ) -> tuple[Reading, Tensor]:
        """`Ballot.cast`. The vote's totals are two columns of one tensor."""
        (rows, vocab), (n_labels, _, n_paths) = scores.shape, self._sizes
        own, path_starts = scores.new_empty(rows, n_labels), scores.new_empty(rows, n_paths)
        tensors = scores, vote.probs, vote.log_total, is_meant, own, path_starts, steered
        fixed, given = map(_address, self._tensors), map(_address, tensors)
        if status := _entry_point()(_LAYOUT.pack(*self._constants, *fixed, rows, vocab, *given)):
            raise cpu.error_for(status)
        return Reading(own, *vote), path_starts

    @functools.cached_property
    def _has_kernel(self) -> bool:
        return self._scorer.own.device.type == "cpu" and self._scorer.backend_in_use() == "cpu"


@functools.cache
def _entry_point() -> Callable[[bytes], int]:
    return cpu.library().semkernel_cast_ballot


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()

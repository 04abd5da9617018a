"""What a model says about the labels, before any method turns it into probabilities."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Evidence(NamedTuple):
    """A model's logits after B prompts, and the labels' paths from there.

    Nothing is normalised here, since the kernel finds each row's logsumexp as it votes.
    """

    logits: Tensor  # [B, V], of the answer's first token
    log_paths: Tensor  # [B, L] float32, of the spellings that are paths, on the logits' scale
    # Whether they are log-probabilities already. A server's are, and add up to less than 1.
    is_normalised: bool = False

    def normalised(self) -> "Evidence":
        """Gives a copy in log-probabilities."""
        if self.is_normalised:
            return self
        shift = logsumexp_of(self.logits)[:, None]
        return Evidence(self.logits - shift, self.log_paths - shift, True)


def logsumexp_of(logits: Tensor) -> Tensor:
    """Gives each row's logsumexp `[B]` in float32; NaN for a row that has no distribution."""
    return finite_or_nan(logits.float().logsumexp(-1))


def finite_or_nan(values: Tensor) -> Tensor:
    return values.where(values.isfinite(), math.nan)


def narrowed(logits: Tensor) -> Tensor:
    """Turns float64, which the kernels do not take, into float32."""
    return logits.float() if logits.dtype == torch.float64 else logits

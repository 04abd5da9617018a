"""Cross-entropy plus a pull toward calibrated probabilities (Singh and Goshtasbpour, 2022)."""

import math
from typing import Any, Final, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, kl_div

from semkernel._utils.arrays import checked_count, checked_pair
from semkernel._utils.tensors import widest_float
from semkernel.calibration import curves
from semkernel.calibration.per_class import scores_and_outcomes, with_top
from semkernel.errors import InputError
from semkernel.training import held_out

Method = Literal["platt_binning", "platt_binning_top", "poscal", "platt_binning_pinned"]
METHODS = ("platt_binning", "platt_binning_top", "poscal")  # the papers'
PINNED: Final = "platt_binning_pinned"
IGNORE_INDEX = -100
_CLAMP = 1e-6
_CPU = torch.device("cpu")


class CalibrationLoss(torch.nn.Module):
    """The mean over rows of `cross_entropy + weight * sum over classes of distance(p, q)`.

    The default method is the one that helps: see docs/training.md. Call `refresh` on
    held-out rows, and once they show overconfidence, `pin` a target q to each training row. With
    the papers' methods, `refresh` on training rows now and then. Until then there is no penalty.

    Args:
        method: `"platt_binning_pinned"`, or the papers' `"platt_binning"`, `"platt_binning_top"`
            or `"poscal"`.
        weight: the paper's lambda.
        bins: how many bins the targets have.
        distance: for the papers' methods, `"squared"`, or `"kl"` for the Bernoulli divergence
            KL(q || p), which at a weight of 1 can ruin a model. Pinned targets are whole
            distributions, and always take the KL divergence.
        refresh_every: optimiser steps between refreshes; None for once an epoch.
        refresh_rows: for the papers' methods, how many training rows a refresh scores; None for
            all.

    Attributes:
        is_overconfident: whether, on the rows of the last refresh, confidence exceeded accuracy by
            a standard error. Never for a model that gives nearly all of them one class.
        pinned: the targets `[N, C]` that `pin` set, or None.

    Raises:
        ValueError: an option is unknown or out of range.

    Examples:
        >>> import torch
        >>> from semkernel.training import CalibrationLoss
        >>> loss, logits = CalibrationLoss(), torch.tensor([[0.01, 0.99], [0.99, 0.01]] * 20).log()
        >>> loss.refresh(logits, torch.tensor([1, 0, 1, 0, 1, 0, 0, 1] * 5))  # 3 in 4 are right
        >>> loss.is_overconfident
        True
        >>> loss.pin(logits[:1])  # those were held-out rows, and this is a training row
        >>> loss.pinned.round(decimals=2)
        tensor([[0.2500, 0.7500]])
        >>> loss(logits[:1], labels=torch.tensor([1]), rows=torch.tensor([0])).round(decimals=1)
        tensor(0.6000)
    """

    def __init__(
        self,
        method: Method = PINNED,
        *,
        weight: float = 1.0,
        bins: int = 10,
        distance: Literal["kl", "squared"] = "squared",
        refresh_every: int | None = None,
        refresh_rows: int | None = None,
    ) -> None:
        super().__init__()
        if method not in (PINNED, *METHODS):
            raise InputError(f"method must be one of {(PINNED, *METHODS)}, got {method!r}")
        if method == PINNED and refresh_rows is not None:
            raise InputError(f"{PINNED} takes no refresh_rows, which is for the papers' methods")
        if distance not in ("kl", "squared"):
            raise InputError(f"distance must be 'kl' or 'squared', got {distance!r}")
        if not 0 <= weight < math.inf:
            raise InputError(f"weight must be 0 or more, got {weight}")
        for name, count in (("refresh_every", refresh_every), ("refresh_rows", refresh_rows)):
            if count is not None:
                checked_count(name, count)
        self.method, self.weight = method, weight
        self.distance = "kl" if method == PINNED else distance
        self.bins = checked_count("bins", bins)
        self.refresh_every, self.refresh_rows = refresh_every, refresh_rows
        self.reset()

    def reset(self) -> None:
        """Forget the targets and the schedule, before training another model."""
        # Not buffers: their sizes come with the first refresh, and `.half()` must pass them by.
        self._curves: dict[str, Tensor] = {}
        self.pinned: Tensor | None = None
        self.is_overconfident = False
        self._last_period = 0

    def forward(self, logits: Tensor, labels: Tensor, rows: Tensor | None = None) -> Tensor:
        """The loss. Call the module itself, so that its hooks run.

        Args:
            logits: `[B, C]`, with C above 1.
            labels: `[B]` class numbers. Rows with -100 are ignored.
            rows: `[B]`, for pinned targets: each row's place among those given to `pin`.

        Returns:
            A scalar, in at least float32.

        Raises:
            ValueError: `logits` has another shape, or other classes than at the last refresh.
        """
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return cross_entropy(logits, labels) + self.penalty(logits, labels, rows)

    def penalty(
        self, logits: Tensor, labels: Tensor | None = None, rows: Tensor | None = None
    ) -> Tensor:
        """The weighted calibration term alone, to add to a loss of your own.

        Args:
            logits: `[B, C]`, with C above 1.
            labels: `[B]`, read only to ignore the rows with -100.
            rows: `[B]`, for pinned targets: each row's place among those given to `pin`.

        Returns:
            A scalar. It is 0 until there are targets.

        Raises:
            ValueError: `logits` has another shape, or other classes than at the last refresh.
        """
        if logits.dim() != 2 or logits.shape[1] < 2:
            raise ValueError(f"logits must have shape [B, C], C > 1, got {tuple(logits.shape)}")
        if self.method == PINNED and (rows is None or len(rows) != len(logits)):
            raise ValueError(f"{PINNED} needs `rows`, a number for each row of the batch")
        has_targets = self.pinned is not None if self.method == PINNED else self._curves
        if not has_targets or self.weight == 0:
            return logits.new_zeros((), dtype=torch.float32)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if self.pinned is None:
            per_row = self._distances_to_curves(logits)
        else:
            self.pinned = self.pinned.to(logits.device)
            per_row = _divergences(logits, self.pinned[rows])
        counted = torch.ones_like(per_row) if labels is None else labels != IGNORE_INDEX
        return self.weight * (per_row * counted).sum() / counted.sum().clamp(min=1)

    def _distances_to_curves(self, logits: Tensor) -> Tensor:
        p = logits.softmax(-1)
        if self.method == "platt_binning_top":
            p = p.max(-1, keepdim=True).values
        q = self.targets(p.detach())
        has_target = ~q.isnan()
        p, q = p.clamp(_CLAMP, 1 - _CLAMP), q.nan_to_num(0.5).clamp(_CLAMP, 1 - _CLAMP)
        if self.distance == "kl":
            gaps = q * (q / p).log() + (1 - q) * ((1 - q) / (1 - p)).log()
        else:
            gaps = (p - q).square()
        return (gaps * has_target).sum(-1)

    def targets(self, scores: Tensor) -> Tensor:
        """The targets q, once there has been a refresh.

        Args:
            scores: probabilities `[B, C]`, or the top ones, `[B, 1]`, for `"platt_binning_top"` and
                `"platt_binning_pinned"`.

        Returns:
            q in the same shape; NaN in an empty bin.

        Raises:
            ValueError: the last refresh had another number of classes.
        """
        if scores.shape[1] != len(self._curves["values"]):
            raise ValueError(
                f"refreshed on {len(self._curves['values'])} classes, got {scores.shape[1]}"
            )
        # The bins' edges need float64, which Apple's MPS lacks.
        device = scores.device if widest_float(scores.device) == torch.float64 else _CPU
        if self._curves["values"].device != device:
            self._curves = {name: each.to(device) for name, each in self._curves.items()}
        fitted, columns = self._curves, scores.T.to(device).double().contiguous()
        if "slope" in fitted:
            columns = (
                fitted["slope"] * columns.logit(curves.EPSILON) + fitted["intercept"]
            ).sigmoid()
        bins = torch.searchsorted(fitted["edges"], columns, right=True)
        return fitted["values"].gather(1, bins).T.to(scores.dtype).to(scores.device)

    def refresh(self, logits: Tensor, labels: Tensor) -> None:
        """Refit the targets.

        Args:
            logits: `[N, C]`, the model's in eval mode: on held-out rows for the pinned method, and
                on training rows for the papers'.
            labels: `[N]` class numbers. Rows with -100 are ignored.

        Raises:
            ValueError: a logit is NaN, or a label is out of range.
        """
        logits, labels = torch.as_tensor(logits).detach().cpu(), torch.as_tensor(labels).cpu()
        counted = labels != IGNORE_INDEX
        probs, y = checked_pair(logits[counted].double().softmax(-1), labels[counted])
        fit = curves.equal_width_histogram if self.method == "poscal" else curves.platt_binning
        pairs = scores_and_outcomes(probs, y, self.method in ("platt_binning_top", PINNED))
        fitted = [fit(scores, outcomes, self.bins) for scores, outcomes in pairs]
        sizes = {"slope": 1, "intercept": 1, "edges": self.bins - 1, "values": self.bins}
        self._curves = {
            name: torch.from_numpy(
                np.stack([_padded(curve[name], sizes[name]) for curve in fitted])
            )
            for name in fitted[0]
        }
        # Pinning would keep a model that has yet to learn the rarer classes from learning them.
        has_learned = held_out.collapsed_to(probs, y) is None
        self.is_overconfident = has_learned and held_out.is_overconfident(probs, y)

    def pin(self, logits: Tensor) -> None:
        """Fix each training row's target: its probabilities now, as the last refresh corrects them.

        Args:
            logits: `[N, C]`, the model's in eval mode on all training rows.

        Raises:
            ValueError: the method is another, there has been no refresh, or a logit is NaN.
        """
        if self.method != PINNED or not self._curves:
            raise ValueError(f"pin needs the method {PINNED}, and a refresh on held-out rows first")
        probs = torch.as_tensor(logits).detach().cpu().double().softmax(-1)
        if probs.dim() != 2 or probs.isnan().any():
            raise ValueError("logits must have shape [N, C], and no NaN")
        top = self.targets(probs.max(-1, keepdim=True).values)
        self.pinned = torch.from_numpy(with_top(probs.numpy(), top.numpy())).float()

    def is_due(self, step: int, epoch: float) -> bool:
        """Whether to refresh now, in a training loop of your own.

        Args:
            step: the optimiser steps completed.
            epoch: the epochs completed, with their fraction.

        Returns:
            True once at the start of each period but the first. With a weight of 0, never. The
            pinned method lets two periods pass, and is never due once it has its targets.
        """
        period = int(epoch + 1e-9) if self.refresh_every is None else step // self.refresh_every
        due, self._last_period = period > self._last_period, period
        if self.method == PINNED:
            due = due and period >= 2 and self.pinned is None
        return due and self.weight > 0

    def rows_to_refresh(self, n_rows: int, seed: int = 0) -> list[int]:
        """Which training rows the next refresh should score.

        Args:
            n_rows: how many there are.
            seed: for the sample.

        Returns:
            Sorted row numbers: all of them, or `refresh_rows` that are new in each period and the
            same in every process.
        """
        if self.refresh_rows is None or self.refresh_rows >= n_rows:
            return list(range(n_rows))
        rng = np.random.default_rng([seed, self._last_period])
        return sorted(rng.choice(n_rows, self.refresh_rows, replace=False).tolist())

    def get_extra_state(self) -> dict[str, Any]:
        """Gives the method, the targets and the period, for `state_dict`."""
        state = {"method": self.method, "curves": self._curves, "period": self._last_period}
        return state if self.pinned is None else state | {"pinned": self.pinned}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        """Takes them back, for `load_state_dict`, if they are of this method."""
        if state["method"] != self.method:
            raise ValueError(f"the state is of {state['method']!r}; name that as the method")
        self._curves, self._last_period = dict(state["curves"]), state["period"]
        self.pinned = state.get("pinned")

    def extra_repr(self) -> str:
        """Gives the options, for `print`."""
        return (
            f"{self.method!r}, weight={self.weight}, bins={self.bins}, distance={self.distance!r}"
        )


def _divergences(logits: Tensor, targets: Tensor) -> Tensor:
    if logits.shape != targets.shape:
        raise ValueError(f"pinned {targets.shape[-1]} classes, got {logits.shape[1]}")
    return kl_div(logits.log_softmax(-1), targets.to(logits.dtype), reduction="none").sum(-1)


def _padded(values: Any, size: int) -> Any:
    """Pads a curve's values with infinity, which no score reaches, where ties left fewer bins."""
    values = np.atleast_1d(values).astype(float)
    return np.pad(values, (0, size - len(values)), constant_values=np.inf)

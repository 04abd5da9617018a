"""What each method resolves to. docs/calibration.md has the measurements behind `auto`."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from torch import Tensor

from semkernel.ops import validation

Method = Literal["auto", "semantic", "constrained"]

_OTHER_TAUS = (0.1, 0.2, 0.4, 0.8)  # halving steps from the paper's


@dataclass(frozen=True)
class Recipe:
    """A saved classifier stores this, so that its probabilities outlast changes to `auto`."""

    k: int | None = 50
    tau: float | None = 0.8  # None: no neighbours, which is the constrained softmax
    # Cosines of centred embeddings; a label's own tokens count for it alone, at any rank.
    centred: bool = False
    softening: float = 0.0

    @classmethod
    def resolve(cls, method: str, k: int | None, tau: float | None) -> "Recipe":
        if method not in _RECIPES:
            raise ValueError(f"method must be one of {tuple(_RECIPES)}, got {method!r}")
        validation.checked_k(k, 1)
        recipe = _RECIPES[method].with_k(None if k is None else int(k))
        if tau is None or method == "constrained":
            return recipe
        return replace(recipe, tau=validation.checked_tau(tau))

    def temperature(self, label_mass: Tensor, n_labels: int) -> Tensor:
        """A model that spends its probability elsewhere is less often right than it claims."""
        doubt = (1 - label_mass).clamp(min=0).sqrt()
        return 1 + self.softening * doubt * (1 + math.log(max(n_labels, 2) / 2))

    def with_k(self, k: int | None) -> "Recipe":
        return replace(self, k=k)

    def for_fitting(self) -> "Recipe":
        """A fit finds its own temperature."""
        return replace(self, softening=0.0)

    def with_other_taus(self) -> list["Recipe"]:
        return list(dict.fromkeys([self, *(replace(self, tau=tau) for tau in _OTHER_TAUS)]))


_RECIPES = {
    # tau and softening were chosen on the fitting rows of `python -m benchmarks.paper`.
    "auto": Recipe(tau=0.2, centred=True, softening=0.8),
    "semantic": Recipe(),
    "constrained": Recipe(tau=None),
}

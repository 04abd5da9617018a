"""What each method resolves to. docs/calibration.md has the measurements behind `auto`."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from torch import Tensor

from semkernel.errors import InputError
from semkernel.ops import validation

Method = Literal["auto", "semantic", "constrained"]

_OTHER_TAUS = (0.1, 0.2, 0.4, 0.8)  # halving steps from the paper's
# For the default prompt alone: on users' prompts, a low label mass is no sign of a wrong answer.
# These, and auto's tau and cap, were chosen on the fitting rows of `python -m benchmarks.paper`.
_SOFTENING, _OPEN_WEIGHT = 0.8, 500.0


@dataclass(frozen=True)
class Recipe:
    """The settings of the vote, and of pooling prompts.

    A saved classifier stores this, so that its probabilities outlast changes to `auto`.
    """

    k: int | None = 50
    tau: float | None = 0.8  # None: no neighbours, which is the constrained softmax
    # Cosines of centred embeddings; a label's own tokens count for it alone, at any rank.
    centred: bool = False
    softening: float = 0.0
    # A token's probability counts once, and a label's neighbours add at most this much for each
    # unit that its own tokens have. None: no bound.
    cap: float | None = None
    open_weight: float = 0.0  # what the open prompt's probabilities count for; 0 leaves it unasked

    def __post_init__(self) -> None:
        validation.checked_k(self.k, 1)
        if self.tau is not None:
            validation.checked_tau(self.tau)
        if min(self.softening, self.open_weight) < 0 or not (self.cap is None or self.cap > 0):
            raise InputError(f"a weight of the recipe is out of range: {self}")

    @classmethod
    def resolve(
        cls, method: str, k: int | None, tau: float | None, default_prompt: bool = False
    ) -> "Recipe":
        if method not in _RECIPES:
            raise InputError(f"method must be one of {tuple(_RECIPES)}, got {method!r}")
        recipe = replace(_RECIPES[method], k=k)
        if method == "auto" and default_prompt:
            recipe = replace(recipe, softening=_SOFTENING, open_weight=_OPEN_WEIGHT)
        if tau is None or method == "constrained":
            return recipe
        return replace(recipe, tau=validation.checked_tau(tau))

    @property
    def counts_own_apart(self) -> bool:
        """Own tokens do not vote, but are added to their label's votes."""
        return self.centred or self.cap is not None

    def temperature(self, label_mass: Tensor, n_labels: int) -> Tensor:
        """Gives each row's softening: a model that strays from the labels is overconfident."""
        doubt = (1 - label_mass).clamp(min=0).sqrt()
        return 1 + self.softening * doubt * (1 + math.log(max(n_labels, 2) / 2))

    def of_weights(self) -> "Recipe":
        """Keeps only what the table of weights depends on."""
        return Recipe(None, self.tau, self.centred, cap=self.cap)

    def without_softening(self) -> "Recipe":
        """For a correction that has a temperature of its own."""
        return replace(self, softening=0.0)

    def with_other_taus(self) -> list["Recipe"]:
        return list(dict.fromkeys([self, *(replace(self, tau=tau) for tau in _OTHER_TAUS)]))


_RECIPES = {
    "auto": Recipe(tau=0.2, centred=True, cap=0.25),
    "semantic": Recipe(),
    "constrained": Recipe(tau=None),
}

"""What each method resolves to. docs/quality.md has the measurements behind `auto`."""

from dataclasses import dataclass, replace
from typing import Literal

from semkernel.errors import InputError
from semkernel.ops import validation

Method = Literal["auto", "semantic", "constrained"]
TopK = int | Literal["auto"] | None

_OTHER_TAUS = (0.1, 0.2, 0.4, 0.8)  # halving steps from the paper's
_OPEN_WEIGHT = 30.0


@dataclass(frozen=True)
class Recipe:
    """The settings of the vote, and of pooling prompts.

    A saved classifier stores this, so that its probabilities outlast changes to `auto`.
    """

    k: int | None = 50
    tau: float | None = 0.8  # None: no neighbours, which is the constrained softmax
    temperature: float = 1.0  # of the votes. At 1 the table is the paper's, and else `auto`'s.
    centred: bool = False  # cosines of centred embeddings
    open_weight: float = 0.0  # what the open prompt counts for; 0 leaves it unasked
    # Only classifiers that 0.2 saved have these two: see `scoring.centred` and `engine.earlier`.
    cap: float | None = None
    softening: float = 0.0

    def __post_init__(self) -> None:
        validation.checked_k(self.k, 1)
        validation.checked_temperature(self.temperature)
        if self.tau is not None:
            validation.checked_tau(self.tau)
        if min(self.softening, self.open_weight) < 0 or not (self.cap is None or self.cap > 0):
            raise InputError(f"a weight of the recipe is out of range: {self}")

    @classmethod
    def resolve(
        cls, method: str, k: TopK = "auto", tau: float | None = None, asks_openly: bool = False
    ) -> "Recipe":
        """Gives a method's recipe, with the user's `k` and `tau` in place of its own."""
        if method not in _RECIPES:
            raise InputError(f"method must be one of {tuple(_RECIPES)}, got {method!r}")
        recipe = _RECIPES[method] if k == "auto" else replace(_RECIPES[method], k=k)
        if method == "auto" and asks_openly:
            recipe = replace(recipe, open_weight=_OPEN_WEIGHT)
        if tau is None or method == "constrained":
            return recipe
        return replace(recipe, tau=validation.checked_tau(tau))

    @property
    def is_tempered(self) -> bool:
        return self.temperature != 1

    def of_weights(self) -> "Recipe":
        """Keeps only what the table of weights depends on."""
        return self if self.is_tempered else replace(self, k=None, open_weight=0, softening=0)

    def without_softening(self) -> "Recipe":
        """Gives a copy without softening, for a correction that has a temperature of its own."""
        return replace(self, softening=0.0)

    def with_other_taus(self) -> list["Recipe"]:
        """Lists itself and those that a fit may prefer. In `auto`'s table, tau barely matters."""
        taus = () if self.is_tempered or self.tau is None else _OTHER_TAUS
        return list(dict.fromkeys([self, *(replace(self, tau=tau) for tau in taus)]))


_RECIPES = {
    "auto": Recipe(k=200, tau=0.2, temperature=2.0, centred=True),
    "semantic": Recipe(),
    "constrained": Recipe(tau=None),
}

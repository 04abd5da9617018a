"""The last step of a question: a fitted map from its probabilities to better ones."""

from dataclasses import dataclass, field

import numpy as np

from semkernel._utils.arrays import Floats
from semkernel.calibration.error_bound import ErrorBound
from semkernel.calibration.probe import Probe
from semkernel.calibration.selection import Chain, Choice
from semkernel.errors import InputError


@dataclass(frozen=True)
class Correction:
    """A probe or a chain of calibrators; with several labels to a text, a chain for each label.

    Where there are both, the chain is for a server, which gives the probe no hidden states.

    Attributes:
        trust: for each chain, or the probe, its share of the result. None stands for all of it.
    """

    chains: list[Chain] = field(default_factory=list)
    probe: Probe | None = None
    trust: list[float] | None = None
    error_bound: ErrorBound | None = None

    def apply(self, probs: Floats, multi_label: bool, hidden: Floats | None = None) -> Floats:
        """Corrects `[N, L]`, but for the rows with NaN."""
        result, known = probs.copy(), ~np.isnan(probs).any(1)
        if not (self.chains and known.any()):
            return result
        if self.probe and (hidden is None or hidden.shape[1] != len(self.probe.weights)):
            raise InputError("the probe was fitted to another model or other prompts")
        if multi_label:
            pairs = zip(self._choices(), probs[known].T, strict=True)
            result[known] = np.stack([choice.apply(p, None) for choice, p in pairs], 1)
        else:
            states = hidden[known] if self.probe and hidden is not None else None
            result[known] = self._choices()[0].apply(probs[known], states)
        return result

    def __bool__(self) -> bool:
        return bool(self.probe or any(self.chains))

    def __str__(self) -> str:
        described = []
        for _, chain, probe, trust in self._choices():
            name = " then ".join(map(repr, [probe] if probe else chain)) or "none"
            described.append(name + f" at {trust:.0%}" * (trust < 0.995))
        # scikit-learn wraps a long repr, and this goes on one line.
        return " ".join(", ".join(dict.fromkeys(described)).split()) or "none"

    def _choices(self) -> list[Choice]:
        pairs = zip(self.chains, self.trust or [1.0] * len(self.chains), strict=True)
        return [Choice(0, chain, self.probe, trust) for chain, trust in pairs]

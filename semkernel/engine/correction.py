"""The last step of a question: a fitted map from its probabilities to better ones."""

from dataclasses import dataclass, field

import numpy as np

from semkernel._utils.arrays import Floats
from semkernel.calibration import selection
from semkernel.calibration.error_bound import ErrorBound
from semkernel.calibration.probe import Probe
from semkernel.calibration.selection import Chain
from semkernel.errors import InputError


@dataclass(frozen=True)
class Correction:
    """A probe or a chain of calibrators; with several labels to a text, a chain for each label."""

    chains: list[Chain] = field(default_factory=list)
    fitted_on: list[str] = field(default_factory=list)  # digests, so that `evaluate` can skip them
    probe: Probe | None = None
    error_bound: ErrorBound | None = None

    def apply(self, probs: Floats, multi_label: bool, hidden: Floats | None = None) -> Floats:
        """Corrects `[N, L]`, but for the rows with NaN."""
        result, known = probs.copy(), ~np.isnan(probs).any(1)
        if self.probe and known.any():
            if hidden is None or hidden.shape[1] != len(self.probe.weights):
                raise InputError("the probe was fitted to another model or other prompts")
            result[known] = self.probe.transform(probs[known], hidden[known])
        elif self.chains and known.any():
            if multi_label:
                pairs = zip(self.chains, probs[known].T, strict=True)
                result[known] = np.stack([selection.apply_chain(*pair) for pair in pairs], 1)
            else:
                result[known] = selection.apply_chain(self.chains[0], probs[known])
        return result

    def __str__(self) -> str:
        if self.probe:
            return repr(self.probe)
        described = (" then ".join(map(repr, chain)) for chain in self.chains)
        # scikit-learn wraps a long repr, and this goes on one line.
        return " ".join(", ".join(dict.fromkeys(described)).split()) or "none"

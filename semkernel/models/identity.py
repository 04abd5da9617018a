"""Telling whether a model is still the one that it was, from a sample of its weights."""

import re
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch

from semkernel.models import adapters

Samples = dict[str, list[float]]  # by a parameter's name and shape

_VALUES = 8  # of each parameter
_PARAMETERS_KEPT = 12
_WRAPPERS = re.compile(r"_orig_mod\.|^base_model\.model\.|\.base_layer|\.original_module")


@dataclass
class Identity:
    """A model's adapter, and some values of its parameters. A server shows no values."""

    adapter: str | None = None
    weights: Samples = field(default_factory=dict)
    adapter_weights: Samples = field(default_factory=dict)

    @classmethod
    def of(cls, model: Any) -> Self:
        in_use, known = adapters.active(model), set(getattr(model, "peft_config", None) or ())
        found = cls(", ".join(in_use) or None)
        for name, each in model.named_parameters():
            # Offloaded and quantised ones hold no values that would compare.
            is_plain = type(each) is torch.nn.Parameter and each.is_floating_point()
            if not is_plain or each.is_meta or each.itemsize < 2 or not each.numel():
                continue
            parts = _WRAPPERS.sub("", name.removeprefix("_orig_mod.")).split(".")
            places = torch.arange(_VALUES, device=each.device) * (each.numel() - 1) // (_VALUES - 1)
            values = [float(f"{x:.5g}") for x in each.detach().take(places).nan_to_num().tolist()]
            key = ".".join(part for part in parts if part not in known) + str(list(each.shape))
            if known.isdisjoint(parts):
                found.weights[key] = values
            elif not set(in_use).isdisjoint(parts):
                found.adapter_weights[key] = values
        return found

    def abridged(self) -> "Identity":
        """Keeps a few parameters, from the first to the last, for a file."""

        def some(samples: Samples) -> Samples:
            names = list(samples)
            kept = names[:: len(names) // _PARAMETERS_KEPT + 1] + names[-1:]
            return {name: samples[name] for name in kept}

        return Identity(self.adapter, some(self.weights), some(self.adapter_weights))

    def difference(self, now: "Identity") -> str | None:
        """Says how a model differs from this one, beyond rounding to half precision."""
        if self.adapter and not now.adapter:
            return (
                f"the model has lost its adapter {self.adapter!r} (whose folder loads as a model)"
            )
        if now.adapter and not self.adapter:
            return f"the model has gained the adapter {now.adapter!r}"
        own, other = self.adapter_weights, now.adapter_weights
        if _differ(own, other) or (own and other and not own.keys() <= other.keys()):
            return "the model's adapter is another one, or has been trained since"
        return "the model's weights have changed" if _differ(self.weights, now.weights) else None


def _differ(before: Samples, now: Samples) -> bool:
    """Compares those that both have, since transformers may rename or fuse parameters."""
    shared = before.keys() & now.keys()
    pairs = ((np.array(before[name]), np.array(now[name])) for name in shared)
    return any(a.shape != b.shape or not np.allclose(a, b, rtol=0.01, atol=1e-6) for a, b in pairs)

"""A sentence encoder's opinion: how near a text lies to each label's own texts."""

import math
from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from semkernel.engine.pooling import Opinion
from semkernel.models.encoder import SentenceEncoder
from semkernel.scoring.label_texts import UNRELATED

# These were chosen on the benchmark's design tasks.
_SHARPNESS, _WEIGHT_PER_LABEL, _MATCH_SLOPE = 24.0, 15.0, 5.0


class Similarity:
    """Holds a vector for each label that has texts."""

    def __init__(self, encoder: SentenceEncoder, texts: Sequence[Sequence[str]]) -> None:
        self.name = encoder.name
        self._has_texts = torch.tensor(list(map(bool, texts)), device="cpu")
        distinct = sorted({*chain(*texts)})  # the labels' order must not matter
        vector_of = dict(zip(distinct, encoder.embed(distinct), strict=True))
        sums = [torch.stack([vector_of[text] for text in own]).sum(0) for own in texts if own]
        self._labels = torch.nn.functional.normalize(torch.stack(sums))
        unrelated = encoder.embed(UNRELATED)
        # Some encoders put unrelated texts at 0, and others at 0.7.
        self._zero = min(float((unrelated @ self._labels.T).mean()), 0.99)
        self._by_chance = float(self.cosines(unrelated).amax(1).median())

    def cosines(self, vectors: Tensor) -> Tensor:
        """Gives `[N, L]`, with an unrelated text at 0, and -inf for a label without texts."""
        found = vectors.new_full((len(vectors), len(self._has_texts)), -math.inf)
        found[:, self._has_texts] = (vectors @ self._labels.T - self._zero) / (1 - self._zero)
        return found

    def opinion(self, vectors: Tensor) -> Opinion:
        """Turns the texts' vectors `[N, d]` into probabilities, times their weight in the pool.

        The weight grows with the number of labels, and is small where no label is near.
        """
        cosines = self.cosines(vectors)
        best = cosines.amax(1, keepdim=True)
        weight = _WEIGHT_PER_LABEL * len(self._labels) * best.clamp(min=1e-3) ** 2
        match = _MATCH_SLOPE * (best[:, 0] - self._by_chance)
        return Opinion(weight * (_SHARPNESS * cosines).softmax(1), match)

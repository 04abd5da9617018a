"""What the classifier needs of a model."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from semkernel.scoring.evidence import Evidence
from semkernel.scoring.spellings import Spellings


class Batch(NamedTuple):
    rows: list[int]  # positions among the prompts that were given
    evidence: Evidence


class Source(Protocol):
    """A model, here or elsewhere."""

    config: Any
    batch_size: int
    max_k: int  # how many of the top tokens it reveals

    def output_embeddings(self) -> Tensor: ...

    def check_labels(self, spellings: Spellings) -> None: ...

    def evidence(
        self, prompts: Sequence[list[int]], spellings: Spellings, prune: float
    ) -> Iterator[Batch]:
        """In any order, until every prompt is done."""

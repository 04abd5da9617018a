"""What the classifier needs of a model."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from torch import Tensor

from semkernel.scoring.evidence import Evidence
from semkernel.scoring.spellings import Spellings


class Source(Protocol):
    """A model, here or elsewhere."""

    config: Any
    batch_size: int
    max_k: int  # how many of the top tokens it reveals

    def output_embeddings(self) -> Tensor: ...

    def check_labels(self, spellings: Spellings) -> None: ...

    def evidence(
        self, prompts: Sequence[list[int]], spellings: Spellings, prune: float
    ) -> Iterator[tuple[list[int], Evidence]]:
        """Yields the positions of some prompts and their evidence, until all are done."""

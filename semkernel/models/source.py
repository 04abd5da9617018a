"""What the classifier needs of a model."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from semkernel.scoring.evidence import Evidence
from semkernel.scoring.spellings import Spellings


class Batch(NamedTuple):
    rows: list[int]  # positions among the prompts that were given
    evidence: Evidence
    hidden: Tensor | None = None  # [B, d], the last hidden state, if it was asked for
    has_failed: bool = False  # a server gave no answer, and the evidence is NaN


class Source(Protocol):
    """A model, here or elsewhere."""

    config: Any
    context: int | None  # the most tokens in a sequence, if there is a limit
    batch_size: int
    max_k: int  # how many of the top tokens it reveals
    reveals_hidden: bool

    def output_embeddings(self) -> Tensor: ...

    def first_tokens(self, prompts: Sequence[list[int]], spellings: Spellings) -> Tensor:
        """Log-probabilities `[N, V]` for a few prompts, as far into the tail as can be had."""

    def evidence(
        self,
        prompts: Sequence[list[int]],
        spellings: Spellings,
        prune: float,
        with_hidden: bool = False,
        template: int = 0,
    ) -> Iterator[Batch]:
        """In any order, until every prompt is done. Prompts of one `template` begin alike."""

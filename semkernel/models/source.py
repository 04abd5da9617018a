"""What the engine needs of a model."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from semkernel.models.identity import Identity
from semkernel.scoring.evidence import Evidence
from semkernel.scoring.paths import DEFAULT_PRUNE
from semkernel.scoring.spellings import Spellings


class Prefill(NamedTuple):
    """Tokenised prompts to run together, each with the labels that may follow it."""

    ids: Sequence[list[int]]
    spellings: Sequence[Spellings]
    prune: float = DEFAULT_PRUNE
    with_hidden: bool = False
    prefix_key: Hashable = None  # if given, their start may be kept for later ones with this key
    texts: Sequence[int] = ()  # which text each is about, if some are about the same
    holds: bool = False  # whether further prompts about these texts follow, and want `Batch.held`
    held: Any = None  # an earlier batch's
    types: Sequence[Sequence[int]] = ()  # each prompt's token types, if the tokenizer has any

    @property
    def longest_path(self) -> int:
        return max(each.longest for each in self.spellings)


class Batch(NamedTuple):
    """The evidence after some of the prompts, which all have the same labels."""

    rows: list[int]  # positions among the prompts that were given
    evidence: Evidence
    hidden: Tensor | None = None  # [B, d], the last hidden state, if it was asked for
    has_failed: bool = False  # a server gave no answer, and the evidence is NaN
    held: Any = None  # the prompts read since the last batch with this, if a model keeps them


class Source(Protocol):
    """A model, here or elsewhere. Several threads may use one."""

    config: Any
    context: int | None  # the most tokens in a sequence, if there is a limit
    batch_size: int
    max_k: int  # how many of the top tokens it reveals
    reveals_hidden: bool
    is_fixed: bool  # whether what it answered once stays true: no caller holds its weights

    def weights_version(self) -> int:
        """Gives a number that changes when a caller changes the weights."""

    def identity(self) -> Identity: ...

    def output_embeddings(self) -> Tensor: ...

    def first_tokens(self, prompts: Sequence[list[int]], spellings: Spellings) -> Tensor:
        """Gives log-probabilities `[N, V]` for a few prompts, as far into the tail as it can."""

    def evidence(self, prompts: Prefill) -> Iterator[Batch]:
        """Runs every prompt, in any order."""

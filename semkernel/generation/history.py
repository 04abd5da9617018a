"""What a processor keeps of one call.

A row is known by a key, which is a hash of its tokens and its prompt's number. So whatever was
kept for a row is found by its tokens, however beams are reordered or drafts are dropped.
"""

import copy
import functools
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from semkernel.generation.prompts import Prompts
from semkernel.generation.watch import Call

_COLUMNS_COMPARED = 64
_NO_IDS = torch.empty(0, 0, dtype=torch.int64, device="cpu")


class Step(NamedTuple):
    """The rows of one decoding step."""

    keys: list[int]
    parents: list[int]  # their keys without the newest token; empty at the first step
    tokens: list[int]


class Generation(NamedTuple):
    """Sequences of one call, without their prompts."""

    tokens: np.ndarray  # [S, n]
    keys: np.ndarray  # [S, steps]: the sequence's key at each step that it took


class History:
    """One call of `generate`, or one run of a decoding loop of the user's.

    Attributes:
        call: None in a loop of the user's, and once the call has ended.
        start: the length of `input_ids` at the first step.
        rows: by key, what the processor keeps for a row at a step.
        scores: by key, for the steps at which a label begins, the labels' probabilities and mass.
        hurried: the keys of the steps at which a string had to end for lack of steps.
        earlier: the batches that a pipeline ran before this one.
    """

    def __init__(
        self, call: Call | None, prompts: Prompts | None, input_ids: Tensor, scores: Tensor
    ) -> None:
        self.call, self.prompts, self.start = call, prompts, input_ids.shape[1]
        self.is_of_generate, self.has_ended = call is not None, False
        self.shows_prompts = prompts is not None and prompts.show_in_output
        self.rows: dict[int, Any] = {}
        self.scores: dict[int, bytes] = {}
        self.hurried: set[int] = set()
        self.earlier: deque[History] | None = None
        self.sequences = input_ids
        self._generation: Generation | None = None
        self._eos_token_ids = prompts.eos_token_ids if prompts else []
        self._pad_token_id = prompts.pad_token_id if call and prompts else None

        hashes = _hashes(input_ids)
        if call and prompts and prompts.values is not None:
            self._numbers = (
                np.arange(len(hashes), dtype=np.uint64) * len(prompts.values) // len(hashes)
            )
        else:
            self._numbers = _numbers_by_scores(hashes, scores)
        self._keys = hashes + self._numbers
        self.first_step = Step(self._keys.tolist(), [], [])

    def advance(self, input_ids: Tensor) -> Step | None:
        """Takes the next step. None if these rows do not continue rows of this call."""
        n_rows, length = input_ids.shape
        if self.has_ended or n_rows != len(self._keys) or length < self.start:
            return None
        if length == self.start:  # assisted decoding comes back to the first step
            keys = _hashes(input_ids) + self._numbers
            if not (self.call and keys.tolist() == self.first_step.keys):
                return None
            self._keys, self.sequences = keys, input_ids
            return self.first_step
        if self.call and self.call.keeps_rows and length == self.sequences.shape[1] + 1:
            parents = self._keys  # so that a late step costs what an early one does
        else:
            parents = _hashes(input_ids[:, :-1]) + self._numbers
        tokens = _on_host(input_ids[:, -1])
        keys = parents + (tokens + 1) * _weights(length)[-1]
        step = Step(keys.tolist(), parents.tolist(), tokens.tolist())
        if not all(map(self.rows.__contains__, step.parents)):
            return None
        self._keys, self.sequences = keys, input_ids
        return step

    def end(self, sequences: Tensor | None) -> None:
        """Takes the call's result, and lets go of its inputs."""
        found = None if sequences is None else self.generation_in(sequences)
        if sequences is not None and found:
            self.sequences = sequences.to("cpu", copy=True)
        self._generation = found or self.generation()
        self.call, self.prompts, self.has_ended = None, None, True

    def as_earlier_batch(self) -> "History":
        """Gives a copy without the prompts' tokens, since a pipeline may run very many."""
        other = copy.copy(self)
        other.sequences, other.earlier = _NO_IDS, None
        return other

    def generation(self) -> Generation:
        """The call's result. While there is none, the rows of its latest step."""
        return self._generation or self._generation_of(_on_host(self.sequences))

    def generation_in(self, sequences: Tensor) -> Generation | None:
        """Reads what some sequences generated. None unless they begin with this call's prompts."""
        if sequences.shape[1] < self.start or not len(sequences):
            return None
        tokens, keys = self._generation_of(_on_host(sequences))
        is_ours = set(keys[:, 0].tolist()) <= set(self.first_step.keys)
        return Generation(tokens, keys[:, :-1]) if is_ours else None

    def is_past_end(self, generation: Generation, eos_token_ids: Sequence[int]) -> np.ndarray:
        """`[S, steps]`: whether the sequence had ended before each step."""
        tokens = generation.tokens
        ends = np.isin(tokens, self._eos_token_ids or eos_token_ids)
        if self._pad_token_id is not None:
            # Padding follows a stopping criterion. Within the text, it is a token like any other.
            ends |= (tokens != self._pad_token_id)[:, ::-1].cumsum(1)[:, ::-1] == 0
        return np.pad(ends.cumsum(1) > 0, [(0, 0), (1, 0)])[:, : generation.keys.shape[1]]

    def _generation_of(self, ids: np.ndarray) -> Generation:
        numbers = self._numbers[np.arange(len(ids)) * len(self._numbers) // len(ids)]
        keys = np.column_stack([numbers, _terms(ids)]).cumsum(1)[:, self.start :]
        return Generation(ids[:, self.start :].astype(np.int64), keys.copy())


def packed(table: Tensor) -> list[bytes]:
    """Stores each row as bytes: thousands of small tensors would fragment the heap."""
    return [row.tobytes() for row in table.float().numpy(force=True)]


def unpacked(rows: Sequence[bytes | None], width: int) -> Tensor:
    """Undoes `packed`, with NaN for a missing row."""
    missing = np.full(width, np.nan, np.float32).tobytes()
    data = bytearray().join(row or missing for row in rows)
    return torch.from_numpy(np.frombuffer(data, np.float32).reshape(-1, width))


def _on_host(ids: Tensor) -> np.ndarray:
    return ids.numpy(force=True).astype(np.uint64)


def _hashes(ids: Tensor) -> np.ndarray:
    return _terms(_on_host(ids)).sum(1)


def _terms(ids: np.ndarray) -> np.ndarray:
    return (ids + 1) * _weights(ids.shape[1])


def _weights(length: int) -> np.ndarray:
    return _odd_numbers(length.bit_length())[:length]


@functools.cache
def _odd_numbers(n_bits: int) -> np.ndarray:
    return np.random.PCG64(0).random_raw(1 << n_bits) | np.uint64(1)


def _numbers_by_scores(keys: np.ndarray, scores: Tensor) -> np.ndarray:
    """Tells apart rows whose tokens are equal, but whose encoder's input or images are not."""
    some = scores[:, :: max(1, scores.shape[1] // _COLUMNS_COMPARED)].float().numpy(force=True)
    _, firsts, alike = np.unique(keys, return_index=True, return_inverse=True)
    if np.allclose(some, some[firsts[alike]], atol=1e-3):
        return np.zeros(len(keys), np.uint64)
    is_new = ~np.isclose(some[1:], some[:-1], atol=1e-3).all(1)
    return np.append(0, is_new.cumsum()).astype(np.uint64)

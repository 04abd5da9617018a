"""Where each row of a `generate` call stands. No step number is passed, so it is inferred.

A row's state is a node of the label trie while it spells a label, and otherwise a `Stage`.
"""

import enum
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from semkernel.scoring.trie import Node


class Stage(enum.Enum):
    REASONING = enum.auto()  # the phrase `after` has not come yet
    DONE = enum.auto()
    ASTRAY = enum.auto()  # a spare beam that was given a masked token


State = Node | Stage


class Phrase:
    """The text after which the label comes. It is sought in decoded text, as tokens merge."""

    def __init__(self, text: str, tokenizer: Any) -> None:
        if not isinstance(text, str) or not text.strip(" "):
            raise ValueError(f"after must be some text, got {text!r}")
        self.text = text.strip(" ")  # a space belongs to the token that follows it
        self._window = len(self.text.encode()) + 2  # a token holds at least a byte
        self._tokenizer = tokenizer

    def is_at_end_of(self, generated: Sequence[int]) -> bool:
        recent = list(generated[-self._window :])
        return self.text in self._tokenizer.decode(recent, clean_up_tokenization_spaces=False)


class RowTracker:
    """A call continues a generation if each row was seen before, or extends a seen row by a token.

    That holds as beams are reordered, and as assisted decoding goes back over its draft.
    """

    def __init__(self, root: Node, phrase: Phrase | None, eos_token_ids: Sequence[int]) -> None:
        self._root, self._phrase, self._eos = root, phrase, set(eos_token_ids)
        self.reset()

    def reset(self) -> None:
        self._prompts: Tensor | None = None
        self._states: dict[int, State] = {}  # by the hash of what was generated

    def states(self, input_ids: Tensor) -> list[State]:
        if continued := self._continue(input_ids):
            return continued
        first = Stage.REASONING if self._phrase else self._root
        self._prompts, self._states = input_ids.clone(), {hash(()): first}
        return [first] * len(input_ids)

    def label_start(self, generated: Sequence[int]) -> int | None:
        """The step at which a finished row began its label, if it did."""
        if self._phrase is None:
            return 0
        state: State = Stage.REASONING
        for length in range(1, len(generated) + 1):
            state = self._advance(state, generated[:length])
            if state is not Stage.REASONING:
                return length if state is self._root else None
        return None

    def _continue(self, input_ids: Tensor) -> list[State] | None:
        if self._prompts is None or self._prompts.device != input_ids.device:
            return None
        length = self._prompts.shape[1]
        if not torch.equal(input_ids[:, :length], self._prompts):
            return None
        states = []
        for generated in map(tuple, input_ids[:, length:].tolist()):
            if hash(generated) not in self._states:
                if (before := self._states.get(hash(generated[:-1]))) is None:
                    return None
                self._states[hash(generated)] = self._advance(before, generated)
            states.append(self._states[hash(generated)])
        # We never lead every row astray: this is a new prompt, a token longer than the last.
        return None if all(state is Stage.ASTRAY for state in states) else states

    def _advance(self, state: State, generated: Sequence[int]) -> State:
        token = generated[-1]
        if isinstance(state, Node):
            ended = token in self._eos and state.label is not None
            return state.children.get(token, Stage.DONE if ended else Stage.ASTRAY)
        if state is not Stage.REASONING:
            return state
        assert self._phrase is not None
        if token in self._eos:
            return Stage.DONE
        return self._root if self._phrase.is_at_end_of(generated) else state

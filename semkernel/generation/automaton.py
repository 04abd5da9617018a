"""An answer's grammar as a transition table, which advances all rows at once on their device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from semkernel._utils.tensors import PerDevice
from semkernel.generation.phrase import Phrase

# Astray is a spare beam that was given a masked token. Idle is a row that writes freely.
DONE, ASTRAY, IDLE, START = range(4)
_STRIDE = 1 << 32  # a state's keys run from state * _STRIDE, one for each token


@dataclass(eq=False)
class State:
    """A place in the answer. No path leads back to it."""

    edges: dict[int, "State"] = field(default_factory=dict)
    offered: list[int] = field(default_factory=list)  # the edges that a row is steered along
    # Whether the first of those ends a label, and so gets all that does not go on to a longer one.
    takes_rest: bool = False
    vote: int | None = None  # the field whose label begins here; its `LabelStep` offers the tokens


class Work(NamedTuple):
    """The work that some set of states needs, so that a step does no other."""

    width: int  # the most tokens that any offers
    takes_rest: int
    reasoning: int
    pausing: int
    answering: int
    done: int
    votes: tuple[int, ...]

    @classmethod
    def of(cls, needs: list[int]) -> "Work":
        width, takes_rest, reasoning, pausing, answering, done, *votes = needs
        fields = tuple(index for index, is_due in enumerate(votes) if is_due)
        return cls(width, takes_rest, reasoning, pausing, answering, done, fields)


class Transitions(NamedTuple):
    """Indexed by states `[B, 1]`.

    Transitions are stored as runs of tokens with one target, which keeps a state of the phrase,
    where every token is allowed, as small as one of the trie.
    """

    run_ends: Tensor
    run_targets: Tensor
    first_offer: Tensor  # [S], into the next two
    offered: Tensor
    offered_by: Tensor
    columns: Tensor  # 0, 1, 2, … up to the most that a state offers
    takes_rest: Tensor  # [S]
    vote: Tensor  # [S]; -1 for none
    needs: Tensor  # [S, 6 + fields]: a `Work` for each state

    def advance(self, states: Tensor, tokens: Tensor) -> Tensor:
        keys = torch.add(tokens.long(), states, alpha=_STRIDE)
        return self.run_targets[torch.searchsorted(self.run_ends, keys, right=True)]

    def work(self, states: Tensor) -> Work:
        """Exactly what these states need. It synchronises."""
        return Work.of(self.needs[states].amax((0, 1)).tolist())


class Automaton:
    """States are numbered in blocks: the answer's, writing the phrase, pausing after it, reasoning.

    A last block repeats reasoning for rows that would rather stop. From there, the token that takes
    the end's place leads to writing the phrase. Tokens alone never lead there: see `Reasoning`.

    Attributes:
        initial: the state of a row that has generated nothing.
        longest: the most steps from the answer's start to the end of the sequence.
    """

    def __init__(
        self, start: State, done: State, eos_token_ids: Sequence[int], phrase: Phrase | None
    ) -> None:
        levels = list(_levels(start))
        states = list(dict.fromkeys(chain([done, State(offered=done.offered), State()], *levels)))
        number = {state: index for index, state in enumerate(states)}
        edges = [{token: number[to] for token, to in state.edges.items()} for state in states]
        runs = [_sparse_runs(each, ASTRAY if i else DONE) for i, each in enumerate(edges)]
        self.n_fields = len({state.vote for state in states} - {None})
        self.longest = len(levels) - 1
        self.first_pause = len(states) + (len(phrase.forced) if phrase else 0)
        self.first_reasoning = self.first_pause + (phrase.n_pauses if phrase else 0)
        self.initial = self.first_reasoning if phrase else START
        if phrase is not None:
            runs += self._runs_before_answer(phrase, edges[START], eos_token_ids)
            forced = [State(offered=[token]) for token in phrase.forced]
            states += forced + [State()] * phrase.n_pauses + forced * 2

        self.table = PerDevice(self._tabulate(states, runs))
        needs = self.table.host.needs.numpy()
        by_step = [needs[[number[state] for state in level]].max(0) for level in levels]
        by_step[1:] = np.maximum(by_step[1:], needs[DONE])  # a row can be stopped at any time
        self._work = [Work.of(each.tolist()) for each in by_step]
        self._work_up_to = [Work.of(each.tolist()) for each in accumulate(by_step, np.maximum)]

    def work_at(self, step: int, or_earlier: bool) -> Work:
        """What rows can need after so many tokens of the answer, known without looking at them."""
        return (self._work_up_to if or_earlier else self._work)[min(step, self.longest)]

    def label_starts(self, generated: Tensor) -> Tensor:
        """`[rows, fields]`: how many tokens each row generated before its label; -1 if none."""
        table, states = self.table.host, torch.full((len(generated), 1), self.initial)
        visited = [states]
        for tokens in generated.cpu().T:
            visited.append(states := table.advance(states, tokens[:, None]))
        path = torch.cat(visited, 1)
        # A label begins at the last of the pauses, if it is the first thing in the answer.
        path[(path >= self.first_pause) & (path < self.first_reasoning)] = START
        is_start = table.vote[path][..., None] == torch.arange(self.n_fields)
        return torch.arange(len(visited))[:, None].where(is_start, -1).amax(1)

    def _runs_before_answer(
        self, phrase: Phrase, first_edges: dict[int, int], eos_token_ids: Sequence[int]
    ) -> list[np.ndarray]:
        """For each block after the answer's."""
        found, pauses = START, []
        for state in range(self.first_pause, self.first_reasoning):
            edges = first_edges | dict.fromkeys(phrase.line_breaks, found)
            pauses.append(_sparse_runs(edges, ASTRAY))
            found = state
        places = np.arange(len(phrase.forced))
        to_writing = np.append(places + self.first_pause - len(places), found)
        to_reasoning = np.append(places + self.first_reasoning, found)

        writing, reasoning, stopping = [], [], []
        for row, forced, onward in zip(
            phrase.transitions, phrase.forced, phrase.instead_of_stopping, strict=True
        ):
            writing.append(_sparse_runs({forced: to_writing[row[forced]]}, ASTRAY))
            reasoning.append(_dense_runs(targets := to_reasoning[row], eos_token_ids))
            targets[onward] = to_writing[row[onward]]
            stopping.append(_dense_runs(targets, eos_token_ids))
        return writing + pauses + reasoning + stopping

    def _tabulate(self, states: list[State], runs: list[np.ndarray]) -> Transitions:
        ends = np.concatenate([each[:, 0] + i * _STRIDE for i, each in enumerate(runs)])
        widths = np.array([len(state.offered) for state in states])
        takes_rest = np.array([state.takes_rest for state in states]) & (widths > 1)
        vote = np.array([-1 if state.vote is None else state.vote for state in states])
        index = np.arange(len(states))
        is_reasoning = index >= self.first_reasoning
        is_pause = ~is_reasoning & (index >= self.first_pause)
        kinds = is_reasoning, is_pause, ~is_reasoning & (index != DONE), index == DONE
        spare = widths.max()  # so that the last state's window stays inside
        arrays = (
            ends,
            np.concatenate([each[:, 1] for each in runs]),
            widths.cumsum() - widths,
            np.array([token for state in states for token in state.offered] + [0] * spare),
            np.append(index.repeat(widths), [-1] * spare),
            np.arange(spare),
            takes_rest,
            vote,
            np.column_stack([widths, takes_rest, *kinds, vote[:, None] == range(self.n_fields)]),
        )
        return Transitions(*map(torch.from_numpy, arrays))


def _levels(start: State) -> Iterator[list[State]]:
    """The states that can be reached with no token, with one, and so on."""
    level = [start]
    while level:
        yield level
        level = list(dict.fromkeys(to for state in level for to in state.edges.values()))


def _sparse_runs(edges: dict[int, int], otherwise: int) -> np.ndarray:
    """`[runs, 2]`: the token before which each run ends, and its target."""
    runs = [
        run for token in sorted(edges) for run in ((token, otherwise), (token + 1, edges[token]))
    ]
    return np.array([*runs, (_STRIDE, otherwise)])


def _dense_runs(targets: np.ndarray, eos_token_ids: Sequence[int]) -> np.ndarray:
    targets[[token for token in eos_token_ids if token < len(targets)]] = DONE
    last = np.flatnonzero(np.diff(targets))
    return np.column_stack([np.append(last + 1, _STRIDE), targets[np.append(last, -1)]])

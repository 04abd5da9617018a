"""Putting a block of texts to a model, in as few tokens as their prompts allow."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from semkernel._utils.progress import Progress
from semkernel.engine.prompt import Prompt
from semkernel.engine.records import Record
from semkernel.engine.tally import Asked, Tally
from semkernel.models.source import Prefill, Source


class Distinct:
    """The different texts among some, so that copies are computed once.

    Attributes:
        places: `[N]`, where each given text is among `texts`.
        copies: how often each of `texts` was given.
    """

    def __init__(self, given: Sequence[str]) -> None:
        # Records with other fields may be equal as strings.
        keys = [(t, *t.fields.items(), t.shown) if isinstance(t, Record) else t for t in given]
        by_key = dict(zip(keys, given, strict=True))
        place_of = {key: place for place, key in enumerate(by_key)}
        self.texts = list(by_key.values())
        self.places = np.array([place_of[key] for key in keys], dtype=np.int64)
        self.copies = np.bincount(self.places)


class _Input(NamedTuple):
    """A text in a prompt, which the model reads once for all the questions that have it."""

    text: int  # its place in the block
    prompt: Prompt  # as its question has it
    asked: Asked
    targets: list[tuple[Tally, int]]  # each with the text's row there


class Reader:
    """Fills some tallies, each of which comes with the places of its texts in the block.

    A prompt with a shortlist has to wait for the open prompt's result. If the two begin alike it
    follows at once, while the model still holds the text.
    """

    def __init__(
        self,
        source: Source,
        texts: Sequence[str],
        tallies: Mapping[Tally, Sequence[int]],
        keeps_prefixes: bool,
    ) -> None:
        self._source, self._texts, self._tallies = source, texts, tallies
        self._keeps_prefixes = keeps_prefixes

    def read(self, copies: Sequence[int], report: Progress) -> None:
        """Runs every prompt of every text, and adds the scores to the tallies.

        `copies` says how many texts each stands for, in the progress that is reported.
        """
        asked = {tally: np.flatnonzero(tally.is_asked).tolist() for tally in self._tallies}
        prompts: dict[int, set[Prompt]] = defaultdict(set)
        for tally, rows in asked.items():
            for row in rows:
                prompts[self._tallies[tally][row]].update(tally.question.prompts())

        def on_done(texts: Iterable[int]) -> None:
            report(sum(copies[text] / len(prompts[text]) for text in texts))

        waiting: list[_Input] = []
        for inputs in _by_start(self._inputs(asked, second_round=False)):
            waiting += self._run(inputs, on_done)
        for inputs in _by_start(waiting):
            self._run(inputs, on_done)

    def _inputs(self, asked: Mapping[Tally, list[int]], second_round: bool) -> list[_Input]:
        """Lists one round's pairs of a text and a prompt, each once however many ask it."""
        found: dict[tuple[int, Prompt], _Input] = {}
        for tally, rows in asked.items():
            for prompt in tally.prompts(second_round):
                for row, worded in zip(rows, tally.asked(prompt, rows), strict=True):
                    text = self._tallies[tally][row]
                    each = found.setdefault((text, prompt), _Input(text, prompt, worded, []))
                    each.targets.append((tally, row))
        return list(found.values())

    def _run(
        self, inputs: list[_Input], on_done: Callable[[Iterable[int]], None], held: Any = None
    ) -> list[_Input]:
        """Runs inputs that begin alike. Gives those that waited for them, and are still to run."""
        encoded = [each.asked.prompt.encode(self._texts[each.text]) for each in inputs]
        tallies = {tally for x in inputs for tally, _ in x.targets}
        start = inputs[0].asked.prompt.start
        goes_on = any(x.start == start for tally in tallies for x in tally.prompts(True))
        prefill = Prefill(
            [each.ids for each in encoded],
            [each.asked.spellings for each in inputs],
            inputs[0].targets[0][0].question.prune,
            any(tally.keeps_hidden for tally in tallies),
            start if self._keeps_prefixes else None,
            [each.text for each in inputs],
            holds=goes_on and held is None,
            held=held,
            types=[each.types for each in encoded],
        )
        ready: dict[Tally, list[int]] = defaultdict(list)
        for batch in self._source.evidence(prefill):
            entries = defaultdict(list)
            for place, at in enumerate(batch.rows):
                for tally, row in inputs[at].targets:
                    entries[tally].append((place, inputs[at].prompt, row, encoded[at]))
                    if tally.question.shortlist and inputs[at].prompt is tally.question.open_prompt:
                        ready[tally].append(row)
            for tally, own in entries.items():
                tally.add(batch, own)
            on_done(inputs[at].text for at in batch.rows)
            if batch.held and ready:
                self._run(self._inputs(ready, second_round=True), on_done, batch.held)
                ready.clear()
            del batch  # before the next pass needs its memory
        return self._inputs(ready, second_round=True)


def _by_start(inputs: Iterable[_Input]) -> list[list[_Input]]:
    """Groups the inputs whose prompts begin alike, and so can share a cached prefix."""
    groups = defaultdict(list)
    for each in inputs:
        groups[each.asked.prompt.start].append(each)
    return list(groups.values())

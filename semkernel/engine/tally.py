"""Collecting a question's results, which arrive a batch at a time and in any order."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from semkernel._utils.arrays import Floats, Ints
from semkernel.engine import legibility
from semkernel.engine.prompt import Encoded, Prompt
from semkernel.engine.question import Question
from semkernel.models.source import Batch
from semkernel.scoring.spellings import Spellings


class Uncorrected(NamedTuple):
    """A question's results for N texts, before its correction. `Predictions` has the meanings."""

    probs: Floats
    label_mass: Floats
    empty: Any
    truncated: Any
    failed: Any
    lost: Floats
    n_tokens: Ints
    hidden: Floats  # [N, prompts * d and any encoder's], or [N, 0] unless it was asked for


class Asked(NamedTuple):
    """A question's prompt as one text gets it."""

    prompt: Prompt
    spellings: Spellings  # those that are followed after it


class Tally:
    """Holds the scores of N texts after each prompt of one question."""

    def __init__(
        self,
        question: Question,
        texts: Sequence[str],
        lost: Floats,
        vectors: Tensor,
        keeps_hidden: bool,
    ) -> None:
        """Starts with every score NaN.

        `vectors` are the texts' from the encoder, `[N, d]`.
        """
        self.vectors = vectors if question.similarity else vectors[:, :0]
        self.question, self.keeps_hidden, self._lost = question, keeps_hidden, lost
        self._texts = texts
        self._empty = np.array([not text.strip() for text in texts], dtype=bool)
        self.is_asked = ~self._empty & (lost <= legibility.ILLEGIBLE)
        self._truncated, self._failed = np.zeros((2, len(texts)), dtype=bool)
        self._n_tokens = np.zeros(len(texts), dtype=np.int64)
        self._number_of = {prompt: n for n, prompt in enumerate(question.prompts())}
        shape = len(self._number_of), len(texts), len(question.scorer.spellings.names)
        self._scores = torch.full(shape, math.nan, dtype=torch.float32, device="cpu")
        self._label_mass, self._hidden = self._scores[..., 0].clone(), self._scores[..., :0]

    def prompts(self, second_round: bool) -> list[Prompt]:
        """Lists the prompts of one round. A shortlist has to wait for the others' results."""
        waits = self.question.shortlist and self.question.shortlist.prompt
        return [each for each in self._number_of if (each is waits) == second_round]

    def asked(self, prompt: Prompt, rows: list[int]) -> list[Asked]:
        """Gives a prompt as each of these rows gets it."""
        question, shortlist = self.question, self.question.shortlist
        if prompt is question.open_prompt:
            return [Asked(prompt, question.no_spellings)] * len(rows)
        if not shortlist:
            followed = question.followed()
            return [Asked(question.listed_for(self._texts[row], prompt), followed) for row in rows]
        lists = shortlist.of(question.opinions(self._scores[:, rows], self.vectors[rows])).tolist()
        return [Asked(shortlist.listing(x), question.scorer.spellings.among(x)) for x in lists]

    def add(self, batch: Batch, entries: Sequence[tuple[int, Prompt, int, Encoded]]) -> None:
        """Scores a batch. An entry is a place in it, the prompt, the text's row, and its tokens."""
        places, prompts, rows, encoded = map(list, zip(*entries, strict=True))
        at = [self._number_of[prompt] for prompt in prompts], rows
        scores, label_mass = self.question.score(prompts[0], batch.evidence)
        self._scores[at], self._label_mass[at] = scores[places], label_mass[places]
        np.logical_or.at(self._truncated, rows, [each.truncated for each in encoded])
        np.add.at(self._n_tokens, rows, [len(each.ids) for each in encoded])
        self._failed[rows] |= batch.has_failed
        if self.keeps_hidden and batch.hidden is not None:
            if not self._hidden.numel():
                shape = *self._label_mass.shape, batch.hidden.shape[1]
                self._hidden = self._scores.new_full(shape, math.nan)
            self._hidden[at] = batch.hidden.float().cpu()[places]

    def result(self) -> Uncorrected:
        """Pools the prompts' scores into probabilities, with what each row's notes need."""
        probs = self.question.probs(self._scores, self._label_mass, self.vectors)
        probs[self._failed] = np.nan  # not even what its other prompts gave
        if not self.question.answers_cut_texts:
            probs[self._truncated] = np.nan
        by_label = self._label_mass.double().unflatten(0, (len(self.question.listed), -1))
        label_mass, hidden = by_label.amax(1).mean(0), self._hidden.transpose(0, 1).flatten(1)
        if hidden.numel():
            hidden = torch.cat([hidden, self.vectors], 1)
        flags = self._empty, self._truncated, self._failed, self._lost, self._n_tokens
        return Uncorrected(probs, label_mass.numpy(), *flags, hidden.numpy())

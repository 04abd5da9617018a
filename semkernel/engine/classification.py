"""The question that a text-classification model answers: a text with no prompt around it."""

from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from semkernel._utils.arrays import Floats
from semkernel.engine.prompt import Encoded, Prompt
from semkernel.engine.question import Question
from semkernel.engine.records import Record, under_names
from semkernel.engine.wording import Wording
from semkernel.scoring.evidence import Evidence

_PAIR = "text", "text_pair"  # as transformers' pipeline names them
_NLI_PAIR = "premise", "hypothesis"


class BareText(Prompt):
    """A text between its tokenizer's special tokens. Fields are shown under their names.

    Args:
        takes_pairs: whether any two fields are a pair of texts, as for an NLI model.
    """

    def __init__(self, tokenizer: Any, limit: int, takes_pairs: bool = False) -> None:
        super().__init__(Wording("{text}", "", False, "", None), tokenizer, True, limit)
        self._takes_pairs = takes_pairs
        self._frames = {n: _frame(tokenizer(*"ab"[:n])) for n in (1, 2)}

    def _encode(self, text: str) -> Encoded:
        parts = [text]
        if isinstance(text, Record):
            shown = {name: text.fields[name] for name in text.shown}
            parts = [under_names(shown)]
            if shown.keys() == set(_PAIR):
                parts = [shown[name] for name in _PAIR]
            elif self._takes_pairs and len(shown) == 2:
                is_named = shown.keys() == set(_NLI_PAIR)  # JSON keeps no order of keys
                parts = [shown[name] for name in (_NLI_PAIR if is_named else shown)]
        ids: list[int] = []
        types: list[int] = []
        for part, token, kind in self._frames[len(parts)]:
            own = [token] if part is None else self._encoder.encode(parts[part])
            ids += own
            types += [] if kind is None else [kind] * len(own)
        return Encoded("\n".join(parts), ids, False, types)


@dataclass(frozen=True, eq=False)
class ClassQuestion(Question):
    """Reads the model's logits as they are. One pass serves all labels, with `multi_label` too."""

    def prompts(self, label: int | None = None) -> list[Prompt]:
        return self.listed[0]

    def score(self, prompt: Prompt, evidence: Evidence) -> tuple[Tensor, Tensor]:
        logits = self.scorer.own.totals(evidence.logits.cpu())
        return logits, torch.ones_like(logits[:, 0])  # there is nothing but its labels

    def probs(self, scores: Tensor, label_mass: Tensor, vectors: Tensor) -> Floats:
        logits = scores[0].double()
        return (logits.sigmoid() if self.multi_label else logits.softmax(-1)).numpy()


def _frame(sample: Any) -> list[tuple[int | None, int, int | None]]:
    """Lists a sample's special tokens and its texts: which text if any, a token, and its type."""
    ids = sample["input_ids"]
    types = sample.get("token_type_ids", [None] * len(ids))
    runs = groupby(zip(sample.sequence_ids(), ids, types, strict=True), lambda each: each[0])
    return [each for part, run in runs for each in (run if part is None else [next(run)])]

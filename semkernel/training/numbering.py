"""Carries each training row's number into its batch, where a pinned target is looked up by it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

ROW = "calibration_row"


@dataclass
class NumberedRows(torch.utils.data.Dataset[dict[str, Any]]):
    """The `chosen` rows of a data set, numbered from 0."""

    dataset: Any
    chosen: Sequence[int]

    def __len__(self) -> int:
        return len(self.chosen)

    def __getitem__(self, number: int) -> dict[str, Any]:
        return {**self.dataset[self.chosen[number]], ROW: number}


@dataclass
class KeepingNumbers:
    """Takes the numbers past a collator, which may drop or refuse a column it does not know."""

    collate: Callable[[list[Any]], Any]

    def __call__(self, rows: list[Any]) -> Any:
        if not (isinstance(rows[0], dict) and ROW in rows[0]):
            return self.collate(rows)
        numbers = torch.tensor([row.pop(ROW) for row in rows])
        return {**self.collate(rows), ROW: numbers}

"""Each prompt's evidence and hidden state on disk, so that trying an idea takes seconds."""

import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from semkernel import Classifier
from semkernel.models import loading
from semkernel.models.local import LocalModel
from semkernel.models.source import Batch, Prefill, Source
from semkernel.scoring.evidence import Evidence
from semkernel.scoring.spellings import Spellings

FOLDER = Path(".benchmarks/evidence")
_ROWS_AT_ONCE = 200


def classifier(model: Any, labels: Any, folder: Path, **options: Any) -> Classifier:
    """Builds one whose passes are all kept, those about its labels too."""

    def source_for(*arguments: Any) -> CachedModel:
        return CachedModel(uncached(*arguments), loading.name_of(model), folder)

    uncached = loading.source_for
    with mock.patch.object(loading, "source_for", source_for):
        return Classifier(model, labels, **options)


class CachedModel:
    reveals_hidden = is_fixed = True
    first_tokens = LocalModel.first_tokens

    def __init__(self, model: Source, name: str, folder: Path) -> None:
        self._model, self._name, self._folder = model, name, folder
        self.config, self.batch_size, self.max_k = model.config, model.batch_size, model.max_k
        self.context = model.context
        self.weights_version, self.identity = model.weights_version, model.identity
        folder.mkdir(parents=True, exist_ok=True)

    def output_embeddings(self) -> Tensor:
        return self._model.output_embeddings()

    def evidence(self, prefill: Prefill) -> Iterator[Batch]:
        """Gives the prompts of one question, in order."""
        paths = [self._path(*each, prefill.prune) for each in zip(*prefill[:2], strict=True)]
        missing = [row for row, path in enumerate(paths) if not path.exists()]
        ids, spellings = ([column[row] for row in missing] for column in prefill[:2])
        unseen = Prefill(ids, spellings, prefill.prune, True, prefill.prefix_key)
        for rows, found, hidden, _ in self._model.evidence(unseen):
            for position, row in enumerate(rows):
                path = paths[missing[row]]
                parts = [part[position].cpu().clone() for part in (*found[:2], hidden)]
                torch.save(parts, part := path.with_suffix(f".{os.getpid()}"))
                part.replace(path)
        for start in range(0, len(paths), _ROWS_AT_ONCE):
            saved = [torch.load(path) for path in paths[start : start + _ROWS_AT_ONCE]]
            *found, hidden = (torch.stack(column) for column in zip(*saved, strict=True))
            yield Batch(list(range(start, start + len(saved))), Evidence(*found), hidden)

    def _path(self, prompt: list[int], spellings: Spellings, prune: float) -> Path:
        prune = prune if spellings.root.children else 1.0  # nothing is followed
        key = json.dumps([self._name, spellings.words, prune, prompt])
        return self._folder / hashlib.sha256(key.encode()).hexdigest()[:24]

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
from semkernel._utils.iteration import chunks
from semkernel.models import loading
from semkernel.models.local import LocalModel, by_labels
from semkernel.models.source import Batch, Prefill, Source
from semkernel.scoring.evidence import Evidence
from semkernel.scoring.spellings import Spellings
from semkernel.scoring.trie import Node, Tokens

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
        """Gives the prompts with the same labels in order."""
        paths = [self._path(*each, prefill.prune) for each in zip(*prefill[:2], strict=True)]
        missing = [row for row, path in enumerate(paths) if not path.exists()]
        ids, spellings = ([column[row] for row in missing] for column in prefill[:2])
        texts = [prefill.texts[row] for row in missing] if prefill.texts else ()
        unseen = Prefill(ids, spellings, prefill.prune, True, prefill.prefix_key, texts)
        for rows, found, hidden, *_ in self._model.evidence(unseen):
            for position, row in enumerate(rows):
                path = paths[missing[row]]
                parts = [part[position].cpu().clone() for part in (*found[:2], hidden)]
                torch.save(parts, part := path.with_suffix(f".{os.getpid()}"))
                part.replace(path)
        for own in by_labels(prefill, range(len(paths))):
            for rows in chunks(own, _ROWS_AT_ONCE):
                saved = [torch.load(paths[row]) for row in rows]
                *found, hidden = (torch.stack(column) for column in zip(*saved, strict=True))
                yield Batch(rows, Evidence(*found), hidden)

    def _path(self, prompt: list[int], spellings: Spellings, prune: float) -> Path:
        prune = prune if spellings.root.children else 1.0  # nothing is followed
        key = json.dumps([self._name, spellings.words, prune, prompt, _ends(spellings.root)])
        return self._folder / hashlib.sha256(key.encode()).hexdigest()[:24]


def _ends(node: Node) -> list[Tokens]:
    return [end for child in node.children.values() for end in _ends(child)] or [node.tokens]

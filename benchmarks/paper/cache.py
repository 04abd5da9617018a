"""Each prompt's evidence and hidden state on disk, so that trying an idea takes seconds."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from semkernel import Classifier
from semkernel.models.source import Batch, Prefill, Source
from semkernel.scoring.evidence import Evidence

FOLDER = Path(".benchmarks/evidence")
_ROWS_AT_ONCE = 200


def cached(classifier: Classifier, folder: Path) -> Classifier:
    engine = classifier.engine
    engine.source = CachedModel(engine.source, str(engine.model_name), folder)
    return classifier


class CachedModel:
    reveals_hidden = is_fixed = True

    def __init__(self, model: Source, name: str, folder: Path) -> None:
        self._model, self._name, self._folder = model, name, folder
        self.config, self.batch_size, self.max_k = model.config, model.batch_size, model.max_k
        self.context, self.first_tokens = model.context, model.first_tokens
        self.weights_version, self.identity = model.weights_version, model.identity
        folder.mkdir(parents=True, exist_ok=True)

    def output_embeddings(self) -> Tensor:
        return self._model.output_embeddings()

    def evidence(self, prefill: Prefill) -> Iterator[Batch]:
        """A classifier's prompts all have the same labels."""
        prompts, spellings, prune = prefill.ids, prefill.spellings[0], prefill.prune
        keys = [json.dumps([self._name, spellings.words, prune, prompt]) for prompt in prompts]
        paths = [self._folder / hashlib.sha256(key.encode()).hexdigest()[:24] for key in keys]
        missing = [row for row, path in enumerate(paths) if not path.exists()]
        unseen = [prompts[row] for row in missing]
        prefill = Prefill(unseen, [spellings] * len(unseen), prune, True, prefill.prefix_key)
        for rows, found, hidden, _ in self._model.evidence(prefill):
            for position, row in enumerate(rows):
                path = paths[missing[row]]
                parts = [part[position].cpu().clone() for part in (*found[:2], hidden)]
                torch.save(parts, path.with_suffix(".part"))
                path.with_suffix(".part").replace(path)
        for start in range(0, len(paths), _ROWS_AT_ONCE):
            saved = [torch.load(path) for path in paths[start : start + _ROWS_AT_ONCE]]
            *found, hidden = (torch.stack(column) for column in zip(*saved, strict=True))
            yield Batch(list(range(start, start + len(saved))), Evidence(*found), hidden)

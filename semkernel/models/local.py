"""A transformers model in this process, as a source of evidence."""

import sys
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from semkernel._utils.private.torch import weights_version
from semkernel.models import adapters, architecture, output_head, routes
from semkernel.models.forward import evaluating, is_out_of_memory
from semkernel.models.identity import Identity
from semkernel.models.packing import PrefixCache, tokens_held
from semkernel.models.source import Batch, Prefill
from semkernel.scoring.evidence import Evidence, narrowed
from semkernel.scoring.paths import FirstTokens, path_scores
from semkernel.scoring.spellings import Spellings

_TOKENS_PER_ROW = 256  # a batch of longer prompts gets fewer rows


class LocalModel:
    """Runs prompts in batches of like length, and halves the batch when memory runs out."""

    reveals_hidden = True

    def __init__(self, model: Any, batch_size: int | None, is_fixed: bool) -> None:
        self.model, self.is_fixed = model, is_fixed
        self.config, self.max_k = model.config, sys.maxsize
        self.context = architecture.context(model)
        self.batch_size = batch_size or (16 if model.device.type == "cpu" else 64)
        self._prefixes: dict[Hashable, PrefixCache] = defaultdict(PrefixCache)
        self._head: tuple[int, Tensor] | None = None  # with the version of its weights

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles it without the prefixes, which hold the last texts."""
        return LocalModel, (self.model, self.batch_size, self.is_fixed)

    def weights_version(self) -> int:
        if self.is_fixed:
            return 0
        return hash((weights_version(self.model), *adapters.active(self.model)))

    def identity(self) -> Identity:
        return Identity.of(self.model)

    def output_embeddings(self) -> Tensor:
        """Reads the head. One that has to be measured is kept until the weights change."""
        head, version = self._head, self.weights_version()
        is_plain = head and output_head.is_plain_linear(self.model.get_output_embeddings())
        if head is None or head[0] != version or is_plain:
            head = self._head = version, output_head.output_embeddings(self.model)
        return head[1]

    def first_tokens(self, prompts: Sequence[list[int]], spellings: Spellings) -> Tensor:
        log_probs = torch.empty(len(prompts), spellings.vocab, dtype=torch.float32)
        for batch in self.evidence(Prefill(prompts, [spellings.among(())] * len(prompts))):
            log_probs[batch.rows] = batch.evidence.normalised().logits.cpu()
        return log_probs

    def evidence(self, prefill: Prefill) -> Iterator[Batch]:
        ids, is_kept = prefill.ids, self.is_fixed and prefill.prefix_key is not None
        prefix = self._prefixes[prefill.prefix_key] if is_kept else PrefixCache()
        longest_path = max((each.longest for each in prefill.spellings), default=0)
        # Longest first, so that a batch too large for memory shows at once.
        waiting = sorted(range(len(ids)), key=lambda row: -len(ids[row]))
        shared = routes.shared_length(self.model, ids, longest_path)
        while waiting:
            held = tokens_held(len(ids[waiting[0]]), shared)
            size = min(self.batch_size, self.batch_size * _TOKENS_PER_ROW // held)
            rows = waiting[: max(size, 1)]
            try:
                with evaluating(self.model):
                    batches = self._run(prefill, rows, longest_path, prefix)
            except (RuntimeError, MemoryError) as error:
                if len(rows) == 1 or not is_out_of_memory(error):
                    raise
                self.batch_size = max(1, self.batch_size // 2)
                continue
            del waiting[: len(rows)]
            yield from batches

    def _run(
        self, prefill: Prefill, rows: list[int], longest_path: int, prefix: PrefixCache
    ) -> list[Batch]:
        """Runs some rows together, and gives a `Batch` for each set of labels among them."""
        groups = defaultdict(list)
        for row in rows:
            groups[prefill.spellings[row]].append(row)
        ids = [prefill.ids[row] for row in chain(*groups.values())]
        run = routes.start_run(self.model, ids, longest_path, prefix, prefill.with_hidden)
        first, sizes = run.first(), list(map(len, groups.values()))
        logits = narrowed(first.logits).split(sizes)
        hidden = [None] * len(sizes) if first.hidden is None else first.hidden.split(sizes)
        paths = path_scores(list(map(FirstTokens.of, groups, logits)), run.extend, prefill.prune)
        return [
            Batch(group, Evidence(x, log_paths.float().to(x.device)), states)
            for group, x, log_paths, states in zip(
                groups.values(), logits, paths, hidden, strict=True
            )
        ]

"""A transformers model in this process, as a source of evidence."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from semkernel.models import architecture, output_head, routes
from semkernel.models.forward import is_out_of_memory, without_dropout
from semkernel.models.packing import PrefixCache
from semkernel.models.source import Batch
from semkernel.scoring.evidence import Evidence
from semkernel.scoring.paths import NO_PATHS
from semkernel.scoring.spellings import Spellings

_TOKENS_PER_ROW = 256  # a batch of longer prompts gets fewer rows


class LocalModel:
    reveals_hidden = True

    def __init__(self, model: Any, batch_size: int | None, private: bool) -> None:
        """`private`: nobody else holds the model, so what it computed once stays true."""
        self.model = model
        self.config, self.max_k = model.config, sys.maxsize
        self.context = architecture.context(model)
        self.batch_size = batch_size or (16 if model.device.type == "cpu" else 64)
        self._keeps_prefixes = private
        self._prefixes: dict[int, PrefixCache] = defaultdict(PrefixCache)

    def output_embeddings(self) -> Tensor:
        return output_head.output_embeddings(self.model)

    def first_tokens(self, prompts: Sequence[list[int]], spellings: Spellings) -> Tensor:
        log_probs = torch.empty(len(prompts), spellings.vocab, dtype=torch.float32)
        for rows, evidence, *_ in self.evidence(prompts, spellings, NO_PATHS):
            log_probs[rows] = evidence.normalised().logits.cpu()
        return log_probs

    def evidence(
        self,
        prompts: Sequence[list[int]],
        spellings: Spellings,
        prune: float,
        with_hidden: bool = False,
        template: int = 0,
    ) -> Iterator[Batch]:
        prefix = self._prefixes[template] if self._keeps_prefixes else PrefixCache()
        # Longest first, so that a batch too large for memory shows at once.
        waiting = sorted(range(len(prompts)), key=lambda row: -len(prompts[row]))
        while waiting:
            size = min(
                self.batch_size, self.batch_size * _TOKENS_PER_ROW // len(prompts[waiting[0]])
            )
            rows = waiting[: max(size, 1)]
            try:
                batch = [prompts[row] for row in rows]
                found, hidden = self._run(batch, spellings, prune, prefix, with_hidden)
            except (RuntimeError, MemoryError) as error:
                if len(rows) == 1 or not is_out_of_memory(error):
                    raise
                self.batch_size = max(1, self.batch_size // 2)
                continue
            del waiting[: len(rows)]
            yield Batch(rows, found, hidden)

    @torch.no_grad()
    def _run(
        self,
        prompts: list[list[int]],
        spellings: Spellings,
        prune: float,
        prefix: PrefixCache,
        with_hidden: bool,
    ) -> tuple[Evidence, Tensor | None]:
        with without_dropout(self.model):
            run = routes.start_run(self.model, prompts, spellings.longest, prefix, with_hidden)
            logits, hidden = run.first()
            return Evidence.gather(spellings, logits, run.extend, prune), hidden

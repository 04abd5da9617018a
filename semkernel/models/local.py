"""A transformers model in this process, as a source of evidence."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor

from semkernel.models import architecture, output_head, routes
from semkernel.models.forward import evaluating, is_out_of_memory
from semkernel.models.packing import PrefixCache, tokens_held
from semkernel.models.runs import Run
from semkernel.models.source import Batch
from semkernel.scoring.evidence import Evidence
from semkernel.scoring.paths import NO_PATHS
from semkernel.scoring.spellings import Spellings

_TOKENS_PER_ROW = 256  # a batch of longer prompts gets fewer rows
_T = TypeVar("_T")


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
        def gather(rows: list[int], run: Run) -> Batch:
            logits, hidden = run.first()
            return Batch(rows, Evidence.gather(spellings, logits, run.extend, prune), hidden)

        return self._in_batches(prompts, spellings.longest, gather, with_hidden, template)

    def evidence_of_each(
        self,
        prompts: Sequence[list[int]],
        spellings: Sequence[Spellings],
        prune: float,
        template: int = 0,
    ) -> Iterator[tuple[int, Evidence]]:
        """For prompts that each have their own labels: a row and its evidence, in any order."""

        def gather(rows: list[int], run: Run) -> Iterator[tuple[int, Evidence]]:
            own = [spellings[row] for row in rows]
            found = Evidence.gather_each(own, run.first().logits, run.extend, prune)
            return zip(rows, found, strict=True)

        longest = max((each.longest for each in spellings), default=0)
        return chain.from_iterable(self._in_batches(prompts, longest, gather, False, template))

    def _in_batches(
        self,
        prompts: Sequence[list[int]],
        longest_path: int,
        gather: Callable[[list[int], Run], _T],
        with_hidden: bool = False,
        template: int = 0,
    ) -> Iterator[_T]:
        prefix = self._prefixes[template] if self._keeps_prefixes else PrefixCache()
        # Longest first, so that a batch too large for memory shows at once.
        waiting = sorted(range(len(prompts)), key=lambda row: -len(prompts[row]))
        shared = routes.shared_length(self.model, prompts, longest_path)
        while waiting:
            held = tokens_held(len(prompts[waiting[0]]), shared)
            size = min(self.batch_size, self.batch_size * _TOKENS_PER_ROW // held)
            rows = waiting[: max(size, 1)]
            batch = [prompts[row] for row in rows]
            try:
                with evaluating(self.model):
                    # The run has no name here, so that its cache is freed with the batch.
                    found = gather(
                        rows, routes.start_run(self.model, batch, longest_path, prefix, with_hidden)
                    )
            except (RuntimeError, MemoryError) as error:
                if len(rows) == 1 or not is_out_of_memory(error):
                    raise
                self.batch_size = max(1, self.batch_size // 2)
                continue
            del waiting[: len(rows)]
            yield found

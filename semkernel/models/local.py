"""A transformers model in this process, as a source of evidence."""

import sys
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from semkernel._utils.private.torch import weights_version
from semkernel._utils.tensors import is_out_of_memory
from semkernel.models import adapters, architecture, output_head, routes
from semkernel.models.batching import Limits, Queue
from semkernel.models.branching import BranchingRun
from semkernel.models.forward import evaluating
from semkernel.models.identity import Identity
from semkernel.models.packing import Rows
from semkernel.models.prefixes import NO_PREFIXES, Prefixes
from semkernel.models.runs import EncoderDecoderRun
from semkernel.models.source import Batch, Prefill
from semkernel.scoring.evidence import Evidence, narrowed
from semkernel.scoring.paths import FirstTokens, path_scores
from semkernel.scoring.spellings import Spellings


class LocalModel:
    """Runs prompts in batches of like length, and halves the batch when memory runs out."""

    reveals_hidden = True

    def __init__(self, model: Any, batch_size: int | None, is_fixed: bool) -> None:
        self.model, self.is_fixed = model, is_fixed
        self.config, self.max_k = model.config, sys.maxsize
        self.context = architecture.context(model)
        self._given_size, self._limits = batch_size, Limits.of(model.device, batch_size)
        self.batch_size = self._limits.prompts
        self._prefixes: dict[Hashable, Prefixes] = {}
        self._head: tuple[int, Tensor] | None = None  # with the version of its weights

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles it without the prefixes, which hold the last texts."""
        return type(self), (self.model, self._given_size, self.is_fixed)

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
        log_probs = torch.empty(len(prompts), spellings.vocab, dtype=torch.float32, device="cpu")
        for batch in self.evidence(Prefill(prompts, [spellings.among(())] * len(prompts))):
            log_probs[batch.rows] = batch.evidence.normalised().logits.cpu()
        return log_probs

    def evidence(self, prefill: Prefill) -> Iterator[Batch]:
        """Runs the prompts a batch at a time, longest first, and yields each batch's logits."""
        if not prefill.ids:
            return
        waiting, key = self._queue(prefill), prefill.prefix_key if self.is_fixed else None
        known = prefill.held or self._prefixes.get(key, NO_PREFIXES)
        while waiting:
            limits = self._limits
            if prefill.held:  # its tokens count again, but are not computed again
                limits = limits._replace(tokens=2 * limits.tokens)
            groups = waiting.next_batch(limits)
            try:
                with evaluating(self.model):
                    batches, held = self._run(prefill, groups, known)
                    known = known if prefill.held or not held else held.first()
            except (RuntimeError, MemoryError) as error:
                if sum(map(len, groups)) == 1 or not is_out_of_memory(error):
                    raise
                self._limits = self._limits.halved()
                continue
            waiting.remove(groups)
            if key is not None and not prefill.held:
                self._prefixes[key] = known
            batches[-1], held = batches[-1]._replace(held=held if prefill.holds else None), None
            yield from batches
            del batches  # before the next pass needs their memory

    def _queue(self, prefill: Prefill) -> Queue:
        packable = routes.longest_packed(self.model, prefill.ids, prefill.longest_path)
        return Queue(prefill.ids, prefill.texts or range(len(prefill.ids)), packable)

    def _run(
        self, prefill: Prefill, groups: list[Rows], known: Prefixes
    ) -> tuple[list[Batch], Prefixes | None]:
        """Runs some texts' rows together, and gives a `Batch` for each set of labels among them."""
        parts = by_labels(prefill, chain(*groups))
        place_of = {row: place for place, row in enumerate(chain(*parts))}
        ids = [prefill.ids[row] for row in place_of]
        groups = [[place_of[row] for row in rows] for rows in groups]
        longest_path = prefill.longest_path
        run = routes.start_run(self.model, ids, longest_path, known, groups, prefill.with_hidden)

        first, sizes = run.first(), list(map(len, parts))
        logits = narrowed(first.logits).split(sizes)
        hidden = [None] * len(sizes) if first.hidden is None else first.hidden.split(sizes)
        followed = [[prefill.spellings[row] for row in rows] for rows in parts]
        firsts = list(map(FirstTokens.of, followed, logits))
        is_cheap = isinstance(run, BranchingRun | EncoderDecoderRun)  # to try a further token
        paths = path_scores(firsts, run.extend, prefill.prune, may_guess=is_cheap)
        batches = [
            Batch(rows, Evidence(x, log_paths.float().to(x.device)), states)
            for rows, x, log_paths, states in zip(parts, logits, paths, hidden, strict=True)
        ]
        return batches, run.held if isinstance(run, BranchingRun) else None


def by_labels(prefill: Prefill, rows: Iterable[int]) -> list[Rows]:
    """Groups rows that can be scored together: shortlists of the same labels, or open prompts."""
    found = defaultdict(list)
    for row in rows:
        found[prefill.spellings[row].labels, bool(prefill.spellings[row].root.children)].append(row)
    return list(found.values())

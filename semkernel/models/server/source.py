"""A model behind an OpenAI-compatible server, as a source of evidence."""

import functools
import itertools
import math
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from typing import Any

import torch
from torch import Tensor

from semkernel.errors import SemkernelWarning, ServerError
from semkernel.models import architecture
from semkernel.models.server import dialects, identity
from semkernel.models.server.checkpoint import read_output_embeddings
from semkernel.models.server.client import Client, Refusal
from semkernel.models.server.dialects import NoLogProbs, Query, Seen
from semkernel.models.server.replies import Listing
from semkernel.models.source import Batch, Prefill
from semkernel.scoring.evidence import Evidence
from semkernel.scoring.paths import NO_PATHS, FirstTokens, Request, path_scores
from semkernel.scoring.spellings import Spellings
from semkernel.scoring.trie import Tokens

_UNSEEN = math.log(0.02)  # a guess at a token that is not shown, against the last that is
_RESERVED = 8  # tokens of its context that a server keeps back; SGLang keeps 6


class ServedModel:
    """Asks a server about each prompt, some at once. The head comes from the checkpoint."""

    reveals_hidden, is_fixed = False, True

    def __init__(
        self,
        client: Client,
        name: str,
        served_name: str | None,
        outline: Any,
        tokenizer: Any,
        k: int,
    ) -> None:
        self.config, self.max_k, self.batch_size = outline.config, k, client.concurrency
        base, listing = _listing(client)
        listed = identity.choose(listing.data, name, served_name)
        self._embeddings = read_output_embeddings(name, outline)
        identity.check(listed, name, tuple(self._embeddings.shape), served_name is not None)
        self._vocabulary = identity.Vocabulary(name, tokenizer, len(self._embeddings))
        self._server = dialects.dialect_of(listed)(client, base, listed, self._vocabulary)
        self._has_warned = False

        parents = [each for each in listing.data if each.id in (listed.id, listed.parent)]
        stated = (each.max_model_len or (each.meta and each.meta.n_ctx) for each in parents)
        limits = [architecture.context(outline), *(n - _RESERVED for n in stated if n)]
        self.context = min(filter(None, limits), default=None)

    def weights_version(self) -> int:
        return 0

    def output_embeddings(self) -> Tensor:
        return self._embeddings

    def first_tokens(self, prompts: Sequence[list[int]], spellings: Spellings) -> Tensor:
        own = [tokens for tokens in spellings.own_tokens if tokens]

        def row(prompt: list[int], k: int) -> Tensor:
            try:
                seen = self._server.ask(Query(prompt, k, own, _has_parts(spellings)))
            except NoLogProbs:
                self._check_health()
                return torch.full((1, spellings.vocab), math.nan)
            ranked = sorted(seen.log_probs.values(), reverse=True)[: seen.n_top] or [-math.inf]
            return self._as_row(seen, ranked[-1] + _UNSEEN)

        try:
            return torch.cat([row(each, max(dialects.DEEP_K, self.max_k)) for each in prompts])
        except Refusal as error:  # many allow only a few; any other fault shows again
            if error.status == HTTPStatus.TOO_MANY_REQUESTS:
                raise
            return torch.cat([row(each, self.max_k) for each in prompts])

    def evidence(self, prefill: Prefill) -> Iterator[Batch]:
        pool = ThreadPoolExecutor(self.batch_size)
        ask = functools.partial(self._batch_of_one, prune=prefill.prune)
        try:
            yield from pool.map(ask, itertools.count(), prefill.ids, prefill.spellings)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _batch_of_one(
        self, row: int, prompt: list[int], spellings: Spellings, prune: float
    ) -> Batch:
        try:
            return Batch([row], self._evidence(prompt, spellings, prune))
        except ServerError as error:
            is_busy = isinstance(error, Refusal) and error.status == HTTPStatus.TOO_MANY_REQUESTS
            if is_busy or isinstance(error, identity.Mismatch):
                raise
            self._check_health()
            warnings.warn(f"a row has no result: {error}", SemkernelWarning, stacklevel=1)
        log_probs = torch.full((1, spellings.vocab), math.nan)
        log_paths = torch.full((1, len(spellings.names)), math.nan)
        return Batch([row], Evidence(log_probs, log_paths, True), has_failed=True)

    def _check_health(self) -> None:
        """A failure was the row's own if a plain prompt gets its answer. If not, this raises."""
        self._server.ask(Query(self._vocabulary.encode(dialects.PLAIN_PROMPT), self.max_k))

    def _evidence(self, prompt: list[int], spellings: Spellings, prune: float) -> Evidence:
        def after(tokens: Tokens) -> Tensor:
            wanted = () if prune == NO_PATHS else spellings.root.at(tokens).ways_on()
            expects_parts = bool(tokens) or _has_parts(spellings)
            seen = self._server.ask(Query([*prompt, *tokens], self.max_k, wanted, expects_parts))
            self._warn_if_few(seen.n_top)
            return self._as_row(seen, -math.inf)

        def extend(requests: Sequence[Request]) -> Tensor:
            """A further column holds what was not shown, so that each row adds up to 1."""
            rows = torch.cat([after(request.tokens) for request in requests])
            return torch.cat([rows, (1 - rows.exp().sum(1, keepdim=True)).clamp(min=0).log()], 1)

        log_probs = after(())
        [log_paths] = path_scores([FirstTokens.of(spellings, log_probs)], extend, prune)
        return Evidence(log_probs, log_paths.float(), True)

    def _as_row(self, seen: Seen, fill: float) -> Tensor:
        row = torch.full((1, self._vocabulary.size), fill)
        row[0, list(seen.log_probs)] = torch.tensor(list(seen.log_probs.values()))
        return row

    def _warn_if_few(self, n_top: int) -> None:
        if n_top < min(self.max_k, self._vocabulary.size) and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"the server gave {n_top} log-probabilities of the {self.max_k} asked for, so "
                f"fewer tokens vote; {dialects.RAISE_THE_LIMIT.format(k=self.max_k)}",
                SemkernelWarning,
                stacklevel=1,
            )


def _listing(client: Client) -> tuple[str, Listing]:
    """With the base URL that has it."""
    errors = []
    for base in client.bases:
        try:
            return base, client.request(f"{base}/models", Listing)
        except Refusal as error:
            if error.status != 404:
                raise
            errors.append(error)
    raise errors[0]


def _has_parts(spellings: Spellings) -> bool:
    return not all(word.isascii() for words in spellings.words.values() for word in words)

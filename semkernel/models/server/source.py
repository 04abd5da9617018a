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
from semkernel.models.identity import Identity
from semkernel.models.server import dialects, matching
from semkernel.models.server.checkpoint import read_output_embeddings
from semkernel.models.server.client import Client, Refusal
from semkernel.models.server.dialects import NoLogProbs, Query, Seen
from semkernel.models.server.replies import Listing
from semkernel.models.source import Batch, Prefill
from semkernel.scoring.evidence import Evidence
from semkernel.scoring.paths import FirstTokens, Request, path_scores
from semkernel.scoring.spellings import Spellings
from semkernel.scoring.trie import Node, Tokens

_UNSEEN = math.log(0.02)  # a guess at a token that is not shown, against the last that is
_MOST_HIDDEN = 0.05  # of the labels' probability, that a label which was not shown may have
_RESERVED = 8  # tokens of its context that a server keeps back; SGLang keeps 6


class LabelsNotShown(ServerError):
    """A label that the server left out may matter."""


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
        self.config, self.batch_size = outline.config, client.concurrency
        base, listing = _listing(client)
        listed = matching.choose(listing.data, name, served_name)
        self._embeddings = read_output_embeddings(name, outline)
        matching.check(listed, name, tuple(self._embeddings.shape), served_name is not None)
        self._vocabulary = matching.Vocabulary(name, tokenizer, len(self._embeddings))
        self._server = dialects.dialect_of(listed)(client, base, listed, self._vocabulary)
        self._adapter = listed.id if listed.parent else None
        self._server.measure_depth(k)
        self.max_k = min(k, self._server.depth)

        parents = [each for each in listing.data if each.id in (listed.id, listed.parent)]
        stated = (n for each in parents for n in each.contexts())
        limits = [architecture.context(outline), *(n - _RESERVED for n in stated)]
        self.context = min(filter(None, limits), default=None)

    def weights_version(self) -> int:
        return 0

    def identity(self) -> Identity:
        return Identity(self._adapter)

    def output_embeddings(self) -> Tensor:
        return self._embeddings

    def first_tokens(self, prompts: Sequence[list[int]], spellings: Spellings) -> Tensor:
        own = [tokens for tokens in spellings.own_tokens if tokens]
        asked = self._server.depth, list(itertools.chain(*own)), own, _has_parts(spellings)

        def row(prompt: list[int]) -> Tensor:
            try:
                seen = self._server.ask(Query(prompt, *asked))
            except NoLogProbs:
                self._check_health()
                return torch.full((1, spellings.vocab), math.nan)
            return self._as_row(seen, _log(seen.ceiling) + _UNSEEN)

        return torch.cat(list(map(row, prompts)))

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
            if is_busy or isinstance(error, matching.Mismatch):
                raise
            if not isinstance(error, LabelsNotShown):
                self._check_health()
            warnings.warn(f"a row has no result: {error}", SemkernelWarning, stacklevel=1)
        log_probs = torch.full((1, spellings.vocab), math.nan)
        log_paths = torch.full((1, len(spellings.names)), math.nan)
        return Batch([row], Evidence(log_probs, log_paths, True), has_failed=True)

    def _check_health(self) -> None:
        """Raises unless a plain prompt gets its answer, in which case a failure was its row's."""
        self._server.ask(Query(self._vocabulary.encode(dialects.PLAIN_PROMPT), self.max_k))

    def _evidence(self, prompt: list[int], spellings: Spellings, prune: float) -> Evidence:
        """Asks for one prompt's first token, and then along the labels' longer spellings."""
        rows: dict[Tokens, Tensor] = {}
        hidden = [0.0]  # after each prefix, the most that a label which was not shown can have

        def after(tokens: Tokens) -> Tensor:
            node = spellings.root.at(tokens)
            query = Query([*prompt, *tokens], self.max_k, expects_parts=bool(tokens) or has_parts)
            if node.children:
                query = query._replace(wanted=list(node.children), needed=_needed(spellings, node))
            seen = self._server.ask(query)
            if lacking := seen.lacking(query):
                log_prefix = sum(float(rows[tokens[:n]][0, t]) for n, t in enumerate(tokens))
                hidden.append(math.exp(log_prefix) * seen.ceiling)
                seen.log_probs.update(dict.fromkeys(lacking, _log(seen.ceiling) + _UNSEEN))
            rows[tokens] = self._as_row(seen, -math.inf)
            return rows[tokens]

        def extend(requests: Sequence[Request]) -> Tensor:
            """A further column holds what was not shown, so that each row adds up to 1."""
            shown = torch.cat([after(request.tokens) for request in requests])
            return torch.cat([shown, (1 - shown.exp().sum(1, keepdim=True)).clamp(min=0).log()], 1)

        has_parts = _has_parts(spellings)
        log_probs = after(())
        [log_paths] = path_scores([FirstTokens.of([spellings], log_probs)], extend, prune)
        own = log_probs[0, list(itertools.chain(*spellings.own_tokens))]
        if max(hidden) > _MOST_HIDDEN * float(own.exp().sum() + log_paths.exp().sum()):
            raise LabelsNotShown(
                f"a label is not among the server's top {self._server.depth} tokens, and may "
                "matter; allow more log-probabilities, or end the prompt where a label should begin"
            )
        return Evidence(log_probs, log_paths.float(), True)

    def _as_row(self, seen: Seen, fill: float) -> Tensor:
        row = torch.full((1, self._vocabulary.size), fill)
        row[0, list(seen.log_probs)] = torch.tensor(list(seen.log_probs.values()))
        return row


def _listing(client: Client) -> tuple[str, Listing]:
    """Fetches the server's list of models, and gives the base URL that has it too."""
    errors = []
    for base in client.bases:
        try:
            return base, client.request(f"{base}/models", Listing)
        except Refusal as error:
            if error.status != 404:
                raise
            errors.append(error)
    raise errors[0]


def _needed(spellings: Spellings, node: Node) -> list[list[int]]:
    """Gives, for each label below, the next tokens of which one tells how likely it is."""
    ways = node.ways_on()
    if node is not spellings.root:
        return list(ways.values())
    return [
        spellings.own_tokens[label]
        or [each for each in tokens if not spellings.is_fragment(node.children[each])]
        or tokens
        for label, tokens in ways.items()
    ]


def _log(probability: float) -> float:
    return math.log(max(probability, 1e-30))


def _has_parts(spellings: Spellings) -> bool:
    return not all(word.isascii() for words in spellings.words.values() for word in words)

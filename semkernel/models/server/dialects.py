"""Asking a server for the next token's top K, and for the labels' tokens outside it.

What a server can do is found by asking it about a plain prompt, since a gateway hides its kind.
The prompt goes as ids, so that the server cannot read users' text as control tokens.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from semkernel._utils.iteration import chunks
from semkernel.errors import ServerError
from semkernel.models.server.client import Client, Refusal
from semkernel.models.server.matching import Mismatch, Vocabulary
from semkernel.models.server.replies import Completion, Generated, Listed, Token

DEEP_K = 1000
PLAIN_PROMPT = "The capital of France is"  # any model follows it with a word
_USUAL_LIMITS = 20, 10, 5  # on log-probabilities; vLLM's default is the first
_IDS_AT_ONCE = 128  # vLLM's limit
_SAME = 0.25  # two requests' log-probabilities of one token, with room for half precision
_LEAST_REST = 1e-6  # what rounding may hide of the probability that was not shown
# With these, even a server that reports probabilities after sampling settings reports raw ones.
_NEUTRAL = {
    "temperature": 0,
    "top_p": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
}


class Query(NamedTuple):
    """What is wanted of the token after one prompt."""

    prompt: list[int]
    k: int
    wanted: Sequence[int] = ()  # every token that leads to a label
    needed: Sequence[Sequence[int]] = ()  # for each label, those of which one must be known
    expects_parts: bool = False  # whether a good answer may be part of a character


class Seen(NamedTuple):
    """What a server showed of that token."""

    log_probs: dict[int, float]
    n_top: int  # how many of the top tokens were given, known or not
    ceiling: float  # the most probability that a token which was not shown can have

    def lacking(self, query: Query) -> list[int]:
        """Gives a token for each label that is not known."""
        return [each[0] for each in query.needed if self.log_probs.keys().isdisjoint(each)]


class NoLogProbs(ServerError):
    """The reply holds no log-probabilities."""


class OpenAI:
    """Asks `/v1/completions`."""

    def __init__(self, client: Client, base: str, listed: Listed, vocabulary: Vocabulary) -> None:
        self._client, self._base, self._listed, self._vocabulary = client, base, listed, vocabulary
        self._plain = vocabulary.encode(PLAIN_PROMPT)
        self.depth = 0  # how many top tokens it gives, once that is measured

    def measure_depth(self, k: int) -> None:
        """Asks for ever fewer log-probabilities, until the server gives them."""
        depths = sorted({max(k, DEEP_K), k, *_USUAL_LIMITS}, reverse=True)
        for depth in depths:
            try:
                self.depth = min(depth, self.ask(Query(self._plain, depth)).n_top)
                return
            except Refusal as error:
                if "prompt format" in str(error):
                    raise Refusal(
                        f"{error}; it takes no token ids as the prompt. In LiteLLM, name the "
                        "model openai/<name>, and not hosted_vllm/<name>"
                    ) from None
                is_too_deep = error.status in (400, 422) or "logprobs" in str(error)
                if not is_too_deep or depth == depths[-1]:
                    raise

    def ask(self, query: Query) -> Seen:
        """Gets the top tokens, and then by any means that the server has, the labels' tokens."""
        by_ids = bool(query.wanted) and self._takes_ids
        depth = max(query.k, self.depth) if query.wanted and not by_ids else query.k
        # When llama.cpp writes part of a character it gives no probabilities at all.
        whole = _forcing(self._plain[-1]) if query.expects_parts and self._can_force else {}
        seen = self._complete(query._replace(k=depth), **whole)
        one = Query(query.prompt, 1)
        if by_ids:  # they replace the top K, so they take a request of their own
            for ids in chunks(sorted(set(query.wanted) - seen.log_probs.keys()), _IDS_AT_ONCE):
                seen.log_probs.update(self._complete(one, logprob_token_ids=ids).log_probs)
        for token in seen.lacking(query):
            if token not in seen.log_probs and self._can_force:
                with contextlib.suppress(NoLogProbs):
                    seen.log_probs.update(self._complete(one, **_forcing(token)).log_probs)
        return seen

    @functools.cached_property
    def _takes_ids(self) -> bool:
        """Whether it reports the tokens that are asked for by id, as vLLM does."""
        return self._reveals(lambda token: {"logprob_token_ids": [token]})

    @functools.cached_property
    def _can_force(self) -> bool:
        """Whether it reports the raw probability of a token that it must write, as llama.cpp."""
        return self._reveals(_forcing)

    def _reveals(self, options_for: Callable[[int], dict[str, Any]]) -> bool:
        """Tries some options on a token that is not the top one, and whose probability is known."""
        known = self._complete(Query(self._plain, min(self.depth, 5))).log_probs
        if len(known) < 2:
            return False
        token = min(known, key=known.__getitem__)
        try:
            found = self._complete(Query(self._plain, 1), **options_for(token)).log_probs
        except NoLogProbs:
            return False
        except Refusal as error:
            if error.status not in (400, 422, 500, 501):
                raise
            return False
        return abs(found.get(token, math.inf) - known[token]) < _SAME

    def _complete(self, query: Query, **options: Any) -> Seen:
        tokens = self._tokens(query.prompt, query.k, options)
        if any(_is_only_text(each) for each in tokens) and self._confuses_tokens:
            raise Mismatch(
                "the server names tokens without ids or leading spaces, so ' joy' and 'joy' cannot "
                "be told apart; with SGLang, make its /generate reachable"
            )
        return self._seen(tokens, query)

    def _tokens(self, prompt: list[int], k: int, options: dict[str, Any]) -> list[Token]:
        body = {"model": self._listed.id, "prompt": prompt, "max_tokens": 1, "logprobs": k}
        body["post_sampling_probs"] = False  # llama.cpp
        body["return_tokens_as_token_ids"] = True  # vLLM
        reply = self._client.request(
            f"{self._base}/completions", Completion, body | _NEUTRAL | options
        )
        return reply.tokens(was_forced="logit_bias" in options)

    def _seen(self, tokens: list[Token], query: Query) -> Seen:
        given = [(each, each.logprob) for each in tokens if each.logprob is not None]
        if not given or sum(math.exp(p) for _, p in given) > 1.02:  # with room for rounding
            raise NoLogProbs("the server's reply holds no log-probabilities")
        found = {self._vocabulary.id_of(each): p for each, p in given}
        is_told = found.pop(None, None) is None or not query.expects_parts
        known = {i: p for i, p in found.items() if i is not None}
        ceiling = max(1 - sum(map(math.exp, known.values())), _LEAST_REST)
        if is_told:  # or a label's token may be among those that could not be told
            top = sorted((p for _, p in given), reverse=True)[: query.k]
            ceiling = min(ceiling, math.exp(top[-1]))
        return Seen(known, len(tokens), ceiling)

    @functools.cached_property
    def _confuses_tokens(self) -> bool:
        if not self._vocabulary.loses_spaces:
            return False
        tokens = self._tokens(self._plain, 5, {})
        return not any(each.token.startswith(" ") for each in tokens)


class SGLang(OpenAI):
    """Asks SGLang's `/generate`, which names tokens by id where `/v1/completions` gives text."""

    _has_generate = True  # a gateway may pass only /v1 on

    def ask(self, query: Query) -> Seen:
        if self._has_generate:
            try:
                return self._generate(query)
            except Refusal as error:
                if error.status not in (404, 405):
                    raise
                self._has_generate = False
        return super().ask(query)

    def _generate(self, query: Query) -> Seen:
        body = {
            "input_ids": query.prompt,
            "sampling_params": {"max_new_tokens": 1, **_NEUTRAL},
            "return_logprob": True,
            "return_text_in_logprobs": True,
            "top_logprobs_num": query.k,
            "token_ids_logprob": sorted(query.wanted) or None,
            "lora_path": self._listed.id if self._listed.parent else None,
        }
        url = f"{self._base.removesuffix('/v1')}/generate"
        return self._seen(self._client.request(url, Generated, body).tokens(), query)


def dialect_of(listed: Listed) -> type[OpenAI]:
    return SGLang if "sglang" in (listed.owned_by or "") else OpenAI


def _forcing(token: int) -> dict[str, Any]:
    return {"logit_bias": {str(token): 1000}}


def _is_only_text(token: Token) -> bool:
    return token.id is None and not token.token.startswith("token_id:")

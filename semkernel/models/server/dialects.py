"""How each kind of server is asked for the next token's top K, and for the labels' own tokens.

The prompt goes as ids, so that the server cannot read users' text as control tokens.
"""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from semkernel._utils.iteration import chunks
from semkernel.errors import ServerError
from semkernel.models.server.client import Client, Refusal
from semkernel.models.server.identity import Mismatch, Vocabulary
from semkernel.models.server.replies import Completion, Generated, Listed, Token

RAISE_THE_LIMIT = "vLLM allows 20 unless started with --max-logprobs {k}; or lower k"
DEEP_K = 1000
PLAIN_PROMPT = "The capital of France is"  # any model follows it with a word
_IDS_AT_ONCE = 128  # vLLM's limit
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
    wanted: Sequence[Sequence[int]] = ()  # for each label, the tokens that lead to it
    expects_parts: bool = False  # whether a good answer may be part of a character


class Seen(NamedTuple):
    """What a server showed of that token."""

    log_probs: dict[int, float]
    n_top: int  # how many of the top tokens were given, known or not


class NoLogProbs(ServerError):
    """The reply holds no log-probabilities."""


class OpenAI:
    """Only the top K can be had."""

    def __init__(self, client: Client, base: str, listed: Listed, vocabulary: Vocabulary) -> None:
        self._client, self._base, self._listed, self._vocabulary = client, base, listed, vocabulary

    def ask(self, query: Query) -> Seen:
        return self._complete(query.prompt, query.k)

    def _complete(self, prompt: list[int], k: int, **options: Any) -> Seen:
        tokens = self._tokens(prompt, k, options)
        if any(_is_only_text(each) for each in tokens) and self._confuses_tokens:
            raise Mismatch(
                "the server names tokens without ids or leading spaces, so ' joy' and 'joy' cannot "
                "be told apart; with SGLang, make its /generate reachable"
            )
        return self._seen(tokens)

    def _tokens(self, prompt: list[int], k: int, options: dict[str, Any]) -> list[Token]:
        body = {"model": self._listed.id, "prompt": prompt, "max_tokens": 1, "logprobs": k}
        body["post_sampling_probs"] = False  # llama.cpp
        body["return_tokens_as_token_ids"] = True  # vLLM
        try:
            url = f"{self._base}/completions"
            reply = self._client.request(url, Completion, body | _NEUTRAL | options)
            return reply.tokens(was_forced="logit_bias" in options)
        except Refusal as error:
            if error.status < 500 and "logprobs" in str(error):
                raise Refusal(f"{error}; {RAISE_THE_LIMIT.format(k=k)}", error.status) from None
            raise

    def _seen(self, tokens: list[Token]) -> Seen:
        given = [(each, each.logprob) for each in tokens if each.logprob is not None]
        if not given or sum(math.exp(p) for _, p in given) > 1.02:  # with room for rounding
            raise NoLogProbs("the server's reply holds no log-probabilities")
        found = {self._vocabulary.id_of(each): p for each, p in given}
        return Seen({i: p for i, p in found.items() if i is not None}, len(tokens))

    @functools.cached_property
    def _confuses_tokens(self) -> bool:
        if not self._vocabulary.loses_spaces:
            return False
        tokens = self._tokens(self._vocabulary.encode(PLAIN_PROMPT), 5, {})
        return not any(each.token.startswith(" ") for each in tokens)


class LlamaCpp(OpenAI):
    """It gives any number of top tokens, and the raw probability of one that it must write."""

    _depth = DEEP_K  # a gateway may allow fewer

    def ask(self, query: Query) -> Seen:
        prompt, k, wanted, expects_parts = query
        # When it writes part of a character it gives no probabilities at all.
        whole = _forcing(self._vocabulary.encode(PLAIN_PROMPT)[-1]) if expects_parts else {}
        depth = max(k, self._depth) if wanted else k
        try:
            seen = self._complete(prompt, depth, **whole)
        except Refusal as error:
            if depth == k or error.status != 400:
                raise
            seen, self._depth = self._complete(prompt, k, **whole), 0
        for tokens in wanted:
            if seen.log_probs.keys().isdisjoint(tokens):
                with contextlib.suppress(NoLogProbs):
                    seen.log_probs.update(
                        self._complete(prompt, 1, **_forcing(tokens[0])).log_probs
                    )
        return seen


class Vllm(OpenAI):
    """`logprob_token_ids` replaces the top K, so it takes a request of its own."""

    _takes_ids = True  # older releases ignore them

    def ask(self, query: Query) -> Seen:
        seen = super().ask(query)
        missing = sorted(set().union(*query.wanted) - seen.log_probs.keys())
        for ids in chunks(missing if self._takes_ids else [], _IDS_AT_ONCE):
            try:
                more = self._complete(query.prompt, 1, logprob_token_ids=ids).log_probs
            except Refusal as error:
                if error.status != 400:
                    raise
                more = {}
            self._takes_ids = not more.keys().isdisjoint(ids)
            seen.log_probs.update(more)
        return seen


class SGLang(OpenAI):
    """Its `/v1/completions` names tokens by their text, and its own `/generate` by id."""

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
            "token_ids_logprob": sorted(set().union(*query.wanted)) or None,
            "lora_path": self._listed.id if self._listed.parent else None,
        }
        url = f"{self._base.removesuffix('/v1')}/generate"
        return self._seen(self._client.request(url, Generated, body).tokens())


def dialect_of(listed: Listed) -> type[OpenAI]:
    return {"llamacpp": LlamaCpp, "vllm": Vllm, "sglang": SGLang}.get(listed.owned_by or "", OpenAI)


def _forcing(token: int) -> dict[str, Any]:
    return {"logit_bias": {str(token): 1000}}


def _is_only_text(token: Token) -> bool:
    return token.id is None and not token.token.startswith("token_id:")

"""A model behind an OpenAI-compatible server, as a source of evidence."""

import functools
import math
import re
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from semkernel.errors import SemkernelWarning, ServerError
from semkernel.models import architecture
from semkernel.models.checkpoint import read_output_embeddings
from semkernel.models.client import Client
from semkernel.models.source import Batch
from semkernel.scoring.evidence import Evidence
from semkernel.scoring.spellings import Spellings
from semkernel.scoring.text import token_texts

_RAISE_THE_LIMIT = "vLLM allows 20 unless started with --max-logprobs {k}; or lower k"
_DEEP_K = 1000
_UNSEEN = math.log(0.02)  # a guess at a token that is not shown, against the last that is
# With these, even a server that reports probabilities after sampling settings reports raw ones.
_NEUTRAL = {
    "temperature": 0,
    "top_p": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "post_sampling_probs": False,  # llama.cpp
    "return_tokens_as_token_ids": True,  # vLLM
}


class _TopToken(NamedTuple):
    id: int | None  # None if it cannot be told which token it is
    log_prob: float


class ServedModel:
    reveals_hidden = False

    def __init__(
        self,
        client: Client,
        name: str,
        served_name: str | None,
        outline: Any,
        tokenizer: Any,
        k: int,
    ) -> None:
        self.context = architecture.context(outline)
        self.config, self._client, self._name = outline.config, client, name
        self._tokenizer, self.max_k, self._has_warned = tokenizer, k, False
        self.batch_size = client.concurrency
        listed = self._listed_model(served_name)
        self._served_name = listed["id"]
        self._embeddings = read_output_embeddings(name, outline)
        self._check_identity(listed, named_by_user=served_name is not None)

    def output_embeddings(self) -> Tensor:
        return self._embeddings

    def check_labels(self, spellings: Spellings) -> None:
        if words := spellings.words_without_own_token:
            raise ValueError(
                f"{', '.join(map(repr, words[:5]))} would need further passes, which a server does "
                "not give; give each such label a word of one token, as in {'card lost': 'lost'}"
            )

    def first_tokens(self, prompts: Sequence[list[int]], spellings: Spellings) -> Tensor:
        try:
            tops = [self._top_tokens(prompt, max(_DEEP_K, self.max_k)) for prompt in prompts]
        except ServerError:  # many allow only a few; any other fault shows again
            tops = [self._top_tokens(prompt, self.max_k) for prompt in prompts]
        return torch.cat(
            [_as_row(top, spellings.vocab, min(p for _, p in top) + _UNSEEN) for top in tops]
        )

    def evidence(
        self,
        prompts: Sequence[list[int]],
        spellings: Spellings,
        prune: float,
        with_hidden: bool = False,
        template: int = 0,
    ) -> Iterator[Batch]:
        pool = ThreadPoolExecutor(self._client.concurrency)
        try:
            for row, top in enumerate(pool.map(self._top_tokens, prompts, repeat(self.max_k))):
                if len(top) < self.max_k and not self._has_warned:
                    self._has_warned = True
                    message = (
                        f"the server gave {len(top)} log-probabilities of the {self.max_k} asked "
                    )
                    message += f"for, so fewer tokens vote; {_RAISE_THE_LIMIT.format(k=self.max_k)}"
                    warnings.warn(message, SemkernelWarning, stacklevel=2)
                log_probs = _as_row(top, spellings.vocab, -math.inf)
                no_paths = torch.full((1, len(spellings.names)), -math.inf)
                yield Batch([row], Evidence(log_probs, no_paths, is_normalised=True))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _top_tokens(self, prompt: list[int], k: int) -> list[_TopToken]:
        # The prompt goes as ids, so that the server cannot read users' text as control tokens.
        body = {
            "model": self._served_name,
            "prompt": prompt,
            "max_tokens": 1,
            "logprobs": k,
        }
        try:
            reply = self._client.request("completions", body | _NEUTRAL)
        except ServerError as error:
            if re.search(r"answered 4\d\d.*logprobs", str(error)):
                raise ServerError(f"{error}; {_RAISE_THE_LIMIT.format(k=k)}") from None
            raise
        try:
            found = reply["choices"][0]["logprobs"]
            if "content" in found:
                entries = found["content"][0]["top_logprobs"]
            else:
                entries = [{"token": t, "logprob": p} for t, p in found["top_logprobs"][0].items()]
            top = [_TopToken(self._id_of(entry), float(entry["logprob"])) for entry in entries]
            if top and sum(math.exp(each.log_prob) for each in top) <= 1.02:  # room for rounding
                return top
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
            pass
        raise ServerError(f"the reply holds no log-probabilities: {self._client.excerpt(reply)}")

    def _id_of(self, entry: dict[str, Any]) -> int | None:
        """None for a token that cannot be told, such as part of a character."""
        text, token = entry.get("token", ""), entry.get("id")
        if re.fullmatch(r"token_id:\d+", text):
            text, token = "", int(text.partition(":")[2])
        if token is None:
            token = self._id_by_bytes.get(bytes(entry.get("bytes") or text.encode()))
            if token is None and _is_word(text):
                raise self._mismatch(f"it has the token {text!r}")
        elif not 0 <= token < len(self._embeddings):
            raise self._mismatch(f"it has a token with id {token}")
        elif _is_word(text) and text.strip() != self._tokenizer.decode([token]).strip():
            raise self._mismatch(f"its token {token} is {text!r}")
        return token

    @functools.cached_property
    def _id_by_bytes(self) -> dict[bytes, int]:
        texts = token_texts(self._tokenizer, len(self._embeddings))
        return {text.encode(): i for i, text in enumerate(texts) if "\ufffd" not in text}

    def _listed_model(self, served_name: str | None) -> dict[str, Any]:
        reply = self._client.request("models")
        try:
            listed = {entry["id"]: entry for entry in reply["data"]}
        except (KeyError, TypeError):
            raise ServerError(f"expected a list of models: {self._client.excerpt(reply)}") from None
        if served_name is not None:
            found = [listed[served_name]] if served_name in listed else []
        else:
            found = [e for e in listed.values() if self._is_named_alike(e) or len(listed) == 1]
        if not found:
            raise ServerError(f"the server has {list(listed)}; choose one with server_model")
        return min(found, key=lambda entry: len(entry["id"]))

    def _check_identity(self, listed: dict[str, Any], named_by_user: bool) -> None:
        stated = listed.get("meta") or {}
        sizes = stated.get("n_vocab"), stated.get("n_embd")
        if None not in sizes and sizes != tuple(self._embeddings.shape):
            raise self._mismatch(f"its head is {sizes}, not {tuple(self._embeddings.shape)}")
        if named_by_user or self._is_named_alike(listed):
            return
        advice = f"it is called {listed['id']!r}; if it is the same, pass that as server_model"
        if None in sizes:
            raise self._mismatch(advice)
        message = f"the server's model has the shape of {self._name!r}, but {advice}"
        warnings.warn(message, SemkernelWarning, stacklevel=2)

    def _is_named_alike(self, listed: dict[str, Any]) -> bool:
        """Equal but for folder, punctuation, and a file's type such as `-Q4_K_M.gguf`."""
        ours, *theirs = (
            re.sub(r"[^a-z0-9]", "", Path(str(name)).name.lower())
            for name in (self._name, listed["id"], listed.get("root"))
        )
        kind = r"(gguf)?((b?f|fp|i?q|int)\d\w*|awq|gptq\w*)?(gguf)?"
        return any(re.fullmatch(ours + kind, name) for name in theirs)

    def _mismatch(self, sign: str) -> ServerError:
        return ServerError(f"the server runs another model than {self._name!r}: {sign}")


def _as_row(top: list[_TopToken], vocab: int, fill: float) -> Tensor:
    log_probs = torch.full((1, vocab), fill)
    for token, log_prob in top:
        if token is not None:
            log_probs[0, token] = log_prob
    return log_probs


def _is_word(text: str) -> bool:
    return text.isascii() and text.strip().isalpha()

"""Finding our model among a server's, and our tokens among those that it names."""

import functools
import re
from itertools import islice
from pathlib import Path
from typing import Any

from semkernel.errors import ServerError
from semkernel.models.server.replies import Listed, Token
from semkernel.scoring.text import token_texts

_PART = "\ufffd"  # how part of a character decodes


class Mismatch(ServerError):
    """The server's model or tokens are not ours, so no row's answer can be used."""

    @classmethod
    def of(cls, name: str, sign: str) -> "Mismatch":
        return cls(f"the server runs another model than {name!r}: {sign}")


def choose(models: list[Listed], name: str, served_name: str | None) -> Listed:
    """Picks our model among those that the server lists."""
    if served_name is not None:
        found = [each for each in models if each.id == served_name]
    else:
        found = [each for each in models if _is_named(each, name) or len(models) == 1]
    if not found:
        names = [each.id for each in models]
        raise ServerError(f"the server has {names}; choose one with server_model")
    return min(found, key=lambda each: len(each.id))


def check(listed: Listed, name: str, head_shape: tuple[int, ...], named_by_user: bool) -> None:
    """Refuses a listed model whose size or name shows it to be another."""
    sizes = (listed.meta.n_vocab, listed.meta.n_embd) if listed.meta else (None, None)
    if None not in sizes and sizes != head_shape:
        raise Mismatch.of(name, f"its head is {sizes}, not {head_shape}")
    # Its shape proves nothing: a base model and its tuned ones all share that.
    if not (named_by_user or _is_named(listed, name)):
        raise Mismatch.of(
            name, f"it is called {listed.id!r}; if it is the same, pass that as server_model"
        )


class Vocabulary:
    """Matches the tokens that a server names to the local tokenizer's."""

    def __init__(self, name: str, tokenizer: Any, size: int) -> None:
        self._name, self._tokenizer, self.size = name, tokenizer, size
        self._texts = token_texts(tokenizer, size)

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text))

    def id_of(self, token: Token) -> int | None:
        """Finds our id for a server's token. None if it is unclear, as for part of a character."""
        text, found = token.token, token.id
        if named := re.fullmatch(r"token_id:(\d{1,9})", text):
            text, found = "", int(named[1])
        is_word = text.isascii() and text.strip().isalpha()
        if found is None:
            found = self._id_by_bytes.get(bytes(token.bytes or text.encode()))
            if found is None and is_word:
                raise Mismatch.of(self._name, f"it has the token {text!r}")
        elif not 0 <= found < self.size:
            raise Mismatch.of(self._name, f"it has a token with id {found}")
        elif is_word:
            ours = self._texts[found] if found < len(self._texts) else ""
            if text.strip() != ours.strip() and _PART not in ours:
                raise Mismatch.of(self._name, f"its token {found} is {text!r}")
        return found

    @functools.cached_property
    def loses_spaces(self) -> bool:
        """Whether a token decoded alone drops its space, as with SentencePiece's `▁joy`."""
        spaced = (i for i, text in enumerate(self._texts) if re.fullmatch(r" [a-z]+", text))
        return any(self._tokenizer.decode([i])[:1] != " " for i in islice(spaced, 1))

    @functools.cached_property
    def _id_by_bytes(self) -> dict[bytes, int]:
        return {text.encode(): i for i, text in enumerate(self._texts) if _PART not in text}


def _is_named(listed: Listed, name: str) -> bool:
    """Whether a listed model has our name, but for folder, punctuation and `-Q4_K_M.gguf`."""
    ours, *theirs = (
        re.sub(r"[^a-z0-9]", "", Path(each).name.lower())
        for each in (name, listed.id, listed.root or "")
    )
    kind = r"(gguf)?((b?f|fp|i?q|int)\d\w*|awq|gptq\w*)?(gguf)?"
    return any(re.fullmatch(ours + kind, each) for each in theirs)

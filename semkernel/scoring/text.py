"""Tokenising users' text so that it stays text."""

import re
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from semkernel.errors import InputError


class Span(NamedTuple):
    """A range of characters in a string."""

    start: int
    end: int


class Tokenised(NamedTuple):
    """A string's tokens."""

    ids: list[int]
    offsets: list[tuple[int, int]]  # each token's start and end, as the tokenizer gives them


def checked_fast(tokenizer: Any) -> Any:
    if not getattr(tokenizer, "is_fast", False):
        kind = type(tokenizer).__name__
        raise TypeError(f"tokenizer must be a fast transformers tokenizer, got {kind}")
    return tokenizer


def token_texts(tokenizer: Any, vocab: int) -> list[str]:
    """What each token adds to a text. Part of a character shows as U+FFFD."""
    # After an anchor, since some decoders drop the first token's leading space.
    anchor = tokenizer.encode("a", add_special_tokens=False)
    rows = [anchor, *([*anchor, token] for token in range(min(len(tokenizer), vocab)))]
    lead, *texts = tokenizer.backend_tokenizer.decode_batch(rows, skip_special_tokens=False)
    return [text[len(lead) :] for text in texts]


def special_tokens_around(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Gives the tokens that the tokenizer puts before a text, and those after it."""
    encoding = tokenizer("a", return_special_tokens_mask=True)
    ids, is_special = encoding["input_ids"], encoding["special_tokens_mask"]
    return ids[: is_special.index(0)], ids[len(ids) - is_special[::-1].index(0) :]


def added_label_tokens(tokenizer: Any, words: Iterable[str]) -> dict[str, int]:
    """The words that were added to the tokenizer, such as `[GOOD]`, and that frame no prompt."""
    added, template = tokenizer.get_added_vocab(), str(tokenizer.chat_template or "")
    roles = [each for each in tokenizer.special_tokens_map.values() if isinstance(each, str)]
    return {w: added[w] for w in words if w in added and w not in roles and w not in template}


class TextEncoder:
    """Encodes strings in which some spans must never become control tokens such as `</s>`."""

    def __init__(self, tokenizer: Any, allowed: Iterable[int] = ()) -> None:
        self.tokenizer = checked_fast(tokenizer)
        # Not only special tokens: `<think>` and `<tool_call>` are plain added ones.
        markup = {
            token_id
            for token, token_id in tokenizer.get_added_vocab().items()
            if token[:1] in "<[" and token[-1:] in ">]"
        }
        # Rare characters rightly become `<unk>`, except where that is also the end of the text.
        harmless = {tokenizer.unk_token_id, *allowed} - {tokenizer.eos_token_id}
        self._control_ids = (markup | set(tokenizer.all_special_ids)) - harmless

    def encode(self, string: str, untrusted: Sequence[Span] | None = None) -> list[int]:
        """Gives the ids alone."""
        return self.tokenise(string, untrusted).ids

    def tokenise(self, string: str, untrusted: Sequence[Span] | None = None) -> Tokenised:
        """Tokenises without added special tokens. By default the whole string is untrusted."""
        spans = [Span(0, len(string))] if untrusted is None else untrusted
        whole = self._unguarded(string)
        # Looking at the ids, not the string, also finds what only normalising turns into a token.
        cuts = [
            (start + end) // 2
            for token_id, (start, end) in zip(*whole, strict=True)
            if token_id in self._control_ids
            and end - start > 1
            and any(low < (start + end) / 2 < high for low, high in spans)
        ]
        if not cuts:
            return whole
        joined = Tokenised([], [])
        for start, end in pairwise([0, *cuts, len(string)]):
            shifted = [Span(low - start, high - start) for low, high in spans]
            ids, offsets = self.tokenise(string[start:end], shifted)
            joined.ids.extend(ids)
            joined.offsets.extend((low + start, high + start) for low, high in offsets)
        return joined

    def _unguarded(self, string: str) -> Tokenised:
        if half := re.search("[\ud800-\udfff]", string):  # as bytes of another encoding arrive
            near = string[max(0, half.start() - 20) : half.end()]
            raise InputError(f"a label or the prompt is not valid Unicode, at {near!a}")
        encoding = self.tokenizer(
            string, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        return Tokenised(encoding["input_ids"], encoding["offset_mapping"])

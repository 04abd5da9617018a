"""How much of a text a tokenizer loses, because it has no tokens for its characters."""

import re
import unicodedata
from collections.abc import Iterable
from itertools import groupby
from typing import Any

from semkernel.errors import InputError

ILLEGIBLE = 0.5  # with more than this share lost, there is no answer
NOTEWORTHY = 0.1
HINT = "name a multilingual model, such as Qwen/Qwen3-1.7B"

_EMOJI_BYTES = 4
_EXAMINED = 10_000  # characters
# Links and handles are legible in any language, and say nothing. Nor do digits and punctuation.
_UNITS = re.compile(r"https?://[!-~]+|@[!-~]+|(?P<word>[^\W0-9_]+)|(?P<sign>\S)")


def lost_share(tokenizer: Any, text: str) -> float:
    """Gives the share of a text's words and emoji in which the tokenizer puts its unknown token.

    One such character loses the word: T5 knows enough Cyrillic letters to keep most of a Russian
    text's characters, and none of its sense. Units count by their bytes in UTF-8, which weighs a
    Chinese character about as much as the letters that would say the same.
    """
    text = text[:_EXAMINED].encode(errors="replace").decode()
    options = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}
    if tokenizer.unk_token_id is None or not text:
        return 0.0
    encoding = tokenizer(text, **options)
    spans = zip(encoding["input_ids"], encoding["offset_mapping"], strict=True)
    unknown = {
        at
        for token, (start, end) in spans
        if token == tokenizer.unk_token_id and text[start:end].strip() != tokenizer.unk_token
        for at in range(start, end)
    }
    matches = _UNITS.finditer(text) if unknown else ()
    units = (m for m in matches if m["word"] or unicodedata.category(m["sign"] or " ") == "So")
    lost = total = 0
    for word, run in groupby(units, key=lambda m: m["word"]):  # a row of emoji counts as one
        size = len(word.encode()) if word else _EMOJI_BYTES
        total += size
        lost += size * any(not unknown.isdisjoint(range(*m.span())) for m in run)
    return lost / total if total else min(1, len(unknown) / len(text.strip() or " "))


def check_legible(tokenizer: Any, what: str, texts: Iterable[str]) -> None:
    """Refuses wording that the model could not read, or whose differences it could not see."""
    seen: dict[tuple[int, ...], str] = {}
    for text in texts:
        if lost_share(tokenizer, text) > ILLEGIBLE:
            raise InputError(
                f"the model has no tokens for most of the {what} {text[:60]!r}; "
                f"reword it, or {HINT}"
            )
        ids = tuple(tokenizer.encode(text.encode(errors="replace").decode(), verbose=False))
        if tokenizer.unk_token_id in ids and (other := seen.setdefault(ids, text)) != text:
            raise InputError(
                f"the model has no tokens for what tells {other[:60]!r} from {text[:60]!r}; "
                f"reword them, or {HINT}"
            )

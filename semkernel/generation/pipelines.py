"""Finding the batches that gave a pipeline's results, which hold text and not the call's output."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

from semkernel.generation.history import History
from semkernel.generation.recorder import MAX_BATCHES

_KEYS = ("generated_text", "generated_token_ids")
_MISMATCH = (
    "these are not the results of the latest call of a pipeline with this processor; pass them "
    f"whole and in order, before its next call, and of at most {MAX_BATCHES:,} batches"
)


def batches_of(results: list[Any], latest: History | None, tokenizer: Any) -> list[History]:
    """Takes the latest batches that have as many sequences, once their texts agree."""
    items = list(chain(*(each if isinstance(each, list) else [each] for each in results)))
    if not items or not all(isinstance(x, Mapping) and x.keys() & _KEYS for x in items):
        raise TypeError("output must be all that generate or a pipeline returned, got another list")
    if latest is None:
        raise ValueError(_MISMATCH)
    batches, generated = [], list[list[int]]()
    for history in latest, *reversed(latest.earlier or ()):
        if len(generated) < len(items):
            batches.append(history)
            generated += history.generation().tokens.tolist()[::-1]
    if len(generated) != len(items):
        raise ValueError(_MISMATCH)

    texts = [_texts_in(item, tokenizer) for item in reversed(items)]
    answers = [_letters(tokenizer.decode(ids, skip_special_tokens=True)) for ids in generated]
    if not all(answer in own[-1] for answer, own in zip(answers, texts, strict=True)):
        raise ValueError(_MISMATCH)
    if texts[0] == answers[:1]:
        # With `return_full_text=False`, only their number tells them from a part of the results.
        is_same = len(batches) > len(latest.earlier or ())
    else:  # the last batch still has its prompts
        pairs = zip(reversed(latest.sequences.tolist()), texts, strict=False)
        is_same = all(_shows(own, ids, latest.start, tokenizer) for ids, own in pairs)
    if not is_same:
        raise ValueError(_MISMATCH)
    return batches[::-1]


def _shows(texts: list[str], ids: list[int], start: int, tokenizer: Any) -> bool:
    """Whether a result is of this sequence. A template adds to a prompt, and truncation cuts it."""
    whole = _letters(tokenizer.decode(ids))
    prompt = _letters(tokenizer.decode(ids[:start], skip_special_tokens=True))
    return all(text in whole for text in texts[-2:]) or prompt in "".join(texts)


def _texts_in(item: Mapping[str, Any], tokenizer: Any) -> list[str]:
    """A result's text, or each of a chat's messages."""
    if "generated_token_ids" in item:
        return [_letters(tokenizer.decode(item["generated_token_ids"]))]
    if isinstance(text := item["generated_text"], str):
        return [_letters(text)]
    return [_letters(each["content"]) for each in text if isinstance(each.get("content"), str)]


def _letters(text: str) -> str:
    """Keeps only a text's letters and digits, as decoding may change spaces and punctuation."""
    return "".join(filter(str.isalnum, text.casefold()))

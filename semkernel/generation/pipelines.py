"""Finding the batches that gave a pipeline's results, which hold text and not the call's output."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

from semkernel.generation.history import History
from semkernel.generation.recorder import MAX_BATCHES

_KEYS = ("generated_text", "generated_token_ids")


def batches_of(results: list[Any], latest: History | None, tokenizer: Any) -> list[History]:
    """Takes the latest batches that have as many sequences, once their texts agree."""
    items = list(chain(*(each if isinstance(each, list) else [each] for each in results)))
    if not items or not all(isinstance(x, Mapping) and x.keys() & _KEYS for x in items):
        raise TypeError("output must be all that generate or a pipeline returned, got another list")
    batches: list[History] = []
    generated: list[Any] = []
    for history in [latest, *reversed(latest.earlier or ())] if latest else []:
        if len(generated) < len(items):
            batches.append(history)
            generated += history.generation().tokens.tolist()[::-1]

    def shown(ids: list[int], skip_special_tokens: bool) -> str:
        return _letters(tokenizer.decode(ids, skip_special_tokens=skip_special_tokens))

    texts = [_texts_in(item, tokenizer) for item in reversed(items)]
    # Only the last batch still has its prompts.
    whole = [shown(ids, False) for ids in reversed(latest.sequences.tolist())] if latest else []
    if not (
        len(generated) == len(items)
        and all(shown(ids, True) in own[-1] for ids, own in zip(generated, texts, strict=True))
        and all(text in row for row, own in zip(whole, texts, strict=False) for text in own[-2:])
    ):
        raise ValueError(
            "these are not the results of the latest call of a pipeline with this processor; pass "
            f"them whole and in order, before its next call, and of at most {MAX_BATCHES:,} batches"
        )
    return batches[::-1]


def _texts_in(item: Mapping[str, Any], tokenizer: Any) -> list[str]:
    """A result's text, or each of a chat's messages."""
    if "generated_token_ids" in item:
        return [_letters(tokenizer.decode(item["generated_token_ids"]))]
    if isinstance(text := item["generated_text"], str):
        return [_letters(text)]
    return [_letters(each["content"]) for each in text if isinstance(each.get("content"), str)]


def _letters(text: str) -> str:
    """Decoding may change spaces and punctuation."""
    return "".join(filter(str.isalnum, text.casefold()))

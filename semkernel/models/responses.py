"""Putting the labels' own texts to a model, to learn which words speak for each."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

from semkernel.errors import ServerError
from semkernel.models.source import Prefill, Source
from semkernel.scoring.label_texts import texts_of
from semkernel.scoring.spellings import Spellings
from semkernel.scoring.text import TextEncoder, special_tokens_around
from semkernel.scoring.vote_table import Response, Responses

NO_TEXT = "..."
OPEN_TEMPLATE = "What is the {noun} of this text? Answer with one word.\n\nText: {text}"
OPEN_ANSWER_START = "The {noun} is"
ANY_NOUN = "keyword"  # it brings out a word of the text's own, which suits any labels

_TOKENS_KEPT = 200
_LONGEST_TEXT = 1000  # characters


def ask(
    source: Source,
    spellings: Spellings,
    encode: Callable[[str], list[int]],
    texts: Sequence[Sequence[str]],
    unrelated: Sequence[str] = (),
) -> Responses:
    """Runs one short pass for each text of each label. `encode` puts a text into the prompt."""
    if not any(texts):
        return Responses([{} for _ in texts], {}, [])
    asked = sorted({NO_TEXT, *chain(*texts), *unrelated})  # the labels' order must not matter
    prompts = [encode(text[:_LONGEST_TEXT]) for text in asked]
    found: dict[str, Response] = {}
    for batch in source.evidence(Prefill(prompts, [spellings.among(())] * len(asked))):
        if batch.has_failed:
            raise ServerError(f"no answer about the labels' text {asked[batch.rows[0]]!r}")
        log_probs = batch.evidence.normalised().logits
        top = log_probs.topk(min(_TOKENS_KEPT, source.max_k, log_probs.shape[1]))
        pairs = map(zip, top.indices.tolist(), top.values.float().exp().tolist())
        found |= zip((asked[row] for row in batch.rows), map(dict, pairs), strict=True)

    def mean(own: Sequence[str]) -> Response:
        total: Any = sum((Counter(found[text]) for text in own), Counter())  # without 0 and NaN
        top = total.most_common(_TOKENS_KEPT)
        return {token: min(1.0, float(f"{p / len(own):.6g}")) for token, p in top}

    return Responses(list(map(mean, texts)), mean([NO_TEXT]), [mean([t]) for t in unrelated])


def for_any_prompt(
    source: Source, spellings: Spellings, texts: Sequence[Sequence[str]] | None = None
) -> Responses:
    """Gets the responses from a plain prompt of our own, where the scored one is the user's."""
    encoder = TextEncoder(spellings.tokenizer)
    before, after = special_tokens_around(spellings.tokenizer)

    def encode(text: str) -> list[int]:
        string = OPEN_TEMPLATE.format(noun=ANY_NOUN, text=text)
        if source.config.is_encoder_decoder:
            ids = [*before, *encoder.encode(string), *after]
        else:
            ids = before + encoder.encode(f"{string}\n{OPEN_ANSWER_START.format(noun=ANY_NOUN)}")
        return ids[-(source.context or len(ids)) :]

    return ask(source, spellings, encode, texts or texts_of(spellings.labels))

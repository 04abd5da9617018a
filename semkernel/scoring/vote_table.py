"""`auto`'s table of weights: which tokens speak for which label.

A token speaks for a label if it resembles one of the label's tokens, or if the model says it when
the label itself is the text. The second serves names of any length, and in any language.
"""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import chain
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from semkernel.errors import InputError
from semkernel.ops.weights import cosines_with
from semkernel.scoring.centred import mean_embedding
from semkernel.scoring.label_texts import as_prose
from semkernel.scoring.spellings import Spellings
from semkernel.scoring.text import TextEncoder

# A model's likeliest first tokens after one prompt, with their probabilities.
Response = dict[Annotated[int, Field(ge=0)], Annotated[float, Field(gt=0, le=1)]]

# These were chosen on the benchmark's design tasks.
_COSINE_POWER = 5
_RESPONSE_WEIGHT, _RESPONSE_POWER = 0.3, 0.25
_BLANK_FACTOR = 100  # what the model says of an empty text tells nothing about any label
_RARE = 2e-5  # so that a token from the far tail of one response does not count in full
_WORDLIKE = re.compile(r"[^\W_]")


@dataclass
class Responses:
    """What a model answers to a prompt that lists no labels."""

    labels: list[Response]  # the mean over each label's texts; empty if it has none
    blank: Response  # about no text
    unrelated: list[Response]  # about texts that fit no label, if there is a class for those


def vote_table(
    embeddings: Tensor, spellings: Spellings, responses: Responses, tau: float, other: int | None
) -> Tensor:
    """Computes the `[V, L]` table, in which nothing speaks for the label at `other`."""
    tokens = sorted({*chain(*responses.labels, responses.blank, *responses.unrelated)})
    if tokens and tokens[-1] >= len(embeddings):
        raise InputError(f"the model has no token {tokens[-1]}, so it is not the one expected")
    table = _resemblance(embeddings, _tokens_of_words(spellings, other), tau)
    if tokens := _words_among(spellings, sorted({*chain(*responses.labels)})):
        probs = as_matrix([*responses.labels, responses.blank], tokens)
        shares = probs[:-1] / (probs[:-1].sum(0) + _BLANK_FACTOR * probs[-1] + _RARE)
        table[tokens] += (_RESPONSE_WEIGHT * shares.T**_RESPONSE_POWER).to(table.device)
    return table


def as_matrix(responses: list[Response], tokens: list[int]) -> Tensor:
    """Gives the probabilities `[responses, tokens]`."""
    column_of = {token: column for column, token in enumerate(tokens)}
    probs = torch.zeros(len(responses), len(tokens), dtype=torch.float32, device="cpu")
    for row, response in zip(probs, responses, strict=True):
        known = {column_of[token]: p for token, p in response.items() if token in column_of}
        row[list(known)] = row.new_tensor(list(known.values()))
    return probs


def _tokens_of_words(spellings: Spellings, other: int | None) -> list[list[set[int]]]:
    """Gives, for each word of each label, its tokens but for punctuation and parts of letters."""
    encoder = TextEncoder(spellings.tokenizer, spellings.added.values())
    unknown, lead = spellings.tokenizer.unk_token_id, encoder.encode("Answer:")

    def of_word(word: str) -> set[int]:
        if word in spellings.added:
            return {spellings.added[word]}
        tokens = encoder.encode(f"Answer: {as_prose(word)}")[len(lead) :]
        known = (each for each in tokens if each != unknown and each < spellings.vocab)
        return {each for each in known if _WORDLIKE.search(spellings.piece(each))}

    return [
        [] if label == other else list(filter(None, map(of_word, words)))
        for label, words in enumerate(spellings.words.values())
    ]


def _resemblance(embeddings: Tensor, words: list[list[set[int]]], tau: float) -> Tensor:
    """Gives each token's cosine with a word's tokens, to a power, for the label's nearest word.

    Embeddings are centred, which puts an unrelated token at 0 in any model. A token that several
    labels have, as `card` in "card lost" and "card fee", counts for less beside the others.
    """
    table = embeddings.new_zeros(len(embeddings), len(words), dtype=torch.float32)
    n_labels_with = Counter(chain(*(set(chain(*each)) for each in words)))
    if not (tokens := sorted(n_labels_with)):
        return table
    mixes = [{token: 1 / n_labels_with[token] for token in word} for word in chain(*words)]
    mix = torch.nn.functional.normalize(as_matrix(mixes, tokens), 1).T.to(table.device)
    owners = torch.tensor([i for i, each in enumerate(words) for _ in each], device=table.device)
    mean = mean_embedding(embeddings)
    if not mean.isfinite().all():
        raise InputError("the model's output embeddings are not all finite")
    targets = torch.nn.functional.normalize(embeddings[tokens] - mean)
    for rows, cosines in cosines_with(embeddings, targets, max(mix.shape), mean):
        by_word = torch.threshold(cosines, tau, 0).pow_(_COSINE_POWER) @ mix
        table[rows].scatter_reduce_(1, owners.expand_as(by_word), by_word.float(), "amax")
    return table


def _words_among(spellings: Spellings, tokens: list[int]) -> list[int]:
    """Leaves out punctuation and control tokens. Part of a Chinese character stays."""
    tokenizer = spellings.tokenizer
    added = set(tokenizer.get_added_vocab().values()) - set(spellings.added.values())
    pieces = {t: spellings.piece(t) for t in tokens if t < len(tokenizer) and t not in added}
    return [token for token, text in pieces.items() if _WORDLIKE.search(text) or "\ufffd" in text]

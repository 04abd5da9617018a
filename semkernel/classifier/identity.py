"""Telling whether a saved classifier meets the model, prompt and labels that it was saved with."""

from typing import NamedTuple

import numpy as np
import torch

from semkernel.classifier.reader import Reader
from semkernel.classifier.saved import Saved, digest_of
from semkernel.scoring.recipe import Recipe

_TEST_TEXT = "The parcel came on Tuesday, and I opened it."
# Rounding the weights to bfloat16 stays within both.
_HEAD_TOLERANCE = 0.01
_ANSWER_TOLERANCE = 0.1


class Fingerprint(NamedTuple):
    """Named as the fields of `Saved` are."""

    head_shape: list[int]
    head_sample: list[float]  # 32 values along the output embeddings' diagonal
    prompt_digest: str
    test_answer: list[float | None]  # the constrained softmax for the test text


def fingerprint(reader: Reader, recipe: Recipe) -> Fingerprint:
    vocab, dim = reader.embeddings.shape
    steps = torch.arange(32)
    sample = reader.embeddings[steps * vocab // 32, steps * dim // 32]
    probs = reader.read([_TEST_TEXT], reader.scorers([Recipe(tau=None)])).probs[0, 0]
    first, *others = (each.encode("a", reader.shown[0]).ids for each in reader.prompts_for(recipe))
    labels = reader.labels.names, reader.shown, reader.spellings.words
    return Fingerprint(
        head_shape=[vocab, dim],
        head_sample=sample.tolist(),
        prompt_digest=digest_of(first, *labels, *others),
        test_answer=[None if np.isnan(p) else round(p, 4) for p in probs.tolist()],
    )


def difference(saved: Saved, now: Fingerprint) -> str | None:
    if now.head_shape != saved.head_shape or not np.allclose(
        now.head_sample, saved.head_sample, rtol=_HEAD_TOLERANCE, atol=1e-6
    ):
        return f"the model is not the one that it was saved with, {saved.model!r}"
    if now.prompt_digest != saved.prompt_digest:
        return "the prompt, the labels or the tokenizer have changed since it was saved"
    gaps = abs(np.array(now.test_answer, dtype=float) - np.array(saved.test_answer, dtype=float))
    if (gaps > _ANSWER_TOLERANCE).any():
        return "the model answers a test text differently than when it was saved"
    return None

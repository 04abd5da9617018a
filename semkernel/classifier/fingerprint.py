"""Telling whether a saved classifier meets the model, prompt and labels that it was saved with."""

import hashlib
import json
from dataclasses import dataclass, replace
from typing import Annotated, Self

import numpy as np
import torch
from pydantic import Field

from semkernel.classifier.definition import Definition
from semkernel.engine.core import Engine
from semkernel.engine.question import Question
from semkernel.models.identity import Identity
from semkernel.scoring.recipe import Recipe

_TEST_TEXT = "The parcel came on Tuesday, and I opened it."
# Rounding the weights to bfloat16 stays within these.
_HEAD_TOLERANCE = 0.01
_ANSWER_TOLERANCE = 0.1
_VECTOR_TOLERANCE = 0.003


@dataclass
class Fingerprint:
    """A few numbers that change with a classifier's model, prompts or labels."""

    head_shape: list[int]
    head_sample: Annotated[list[float], Field(min_length=32, max_length=32)]  # along the diagonal
    prompt_digest: str
    test_answer: list[float | None]  # the constrained softmax for the test text
    identity: Identity | None  # None in the files of earlier versions
    test_vector: list[float]  # the start of any encoder's, for the test text

    @classmethod
    def of(cls, engine: Engine, definition: Definition, question: Question) -> Self:
        """Takes the fingerprint, which runs the model on one test text."""
        embeddings, steps = engine.source.output_embeddings(), torch.arange(32, device="cpu")
        (vocab, dim), shown = embeddings.shape, definition.shown_labels
        first, *others = (each.about(shown[0]).encode("a").ids for each in question.prompts(0))
        parts = first, definition.labels.names, shown, question.scorer.spellings.words, *others
        vector = engine.encoder.embed([_TEST_TEXT])[0, :32].tolist() if engine.encoder else []
        question = replace(question, as_given=None)  # a list of all the labels need not even fit
        probs = engine.compare([_TEST_TEXT], question, [Recipe(tau=None)]).probs[0, 0]
        return cls(
            head_shape=[vocab, dim],
            head_sample=embeddings[steps * vocab // 32, steps * dim // 32].tolist(),
            prompt_digest=hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16],
            test_answer=[None if np.isnan(p) else round(p, 4) for p in probs.tolist()],
            identity=engine.source.identity(),
            test_vector=[round(value, 5) for value in vector],
        )

    def abridged(self) -> Self:
        return replace(self, identity=self.identity and self.identity.abridged())

    def difference(self, now: Self, model_name: str | None) -> str | None:
        """Says what has changed since this one was taken, if anything has."""
        before, after = self.identity, now.identity if now.head_shape == self.head_shape else None
        if before and after and (difference := before.difference(after)):
            return difference
        if now.head_shape != self.head_shape or not np.allclose(
            now.head_sample, self.head_sample, rtol=_HEAD_TOLERANCE, atol=1e-6
        ):
            return f"the model is not the one that it was saved with, {model_name!r}"
        then, vector = self.test_vector, now.test_vector
        if len(then) != len(vector) or not np.allclose(then, vector, atol=_VECTOR_TOLERANCE):
            return "the encoder is not the one that it was saved with"
        if now.prompt_digest != self.prompt_digest or len(now.test_answer) != len(self.test_answer):
            return "the prompt, the labels or the tokenizer have changed since it was saved"
        gaps = np.array(now.test_answer, dtype=float) - np.array(self.test_answer, dtype=float)
        if (abs(gaps) > _ANSWER_TOLERANCE).any():
            return "the model answers a test text differently than when it was saved"
        return None

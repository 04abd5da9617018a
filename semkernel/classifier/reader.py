"""Putting texts to a model once, and scoring what it says under any number of recipes."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from semkernel._utils.arrays import Floats
from semkernel.classifier.prompt import Prompt, Wording
from semkernel.models.source import Source
from semkernel.scoring.evidence import Evidence
from semkernel.scoring.recipe import Recipe
from semkernel.scoring.scorer import Scorer
from semkernel.scoring.spellings import Spellings

Progress = Callable[[float], object]  # told how many more texts are done

_YES_OR_NO = ["no", "yes"]
_PROMPTS_AT_ONCE = 4096  # bounds the token ids held


class Readings(NamedTuple):
    probs: Floats  # [recipes, texts, labels]; NaN for an empty text
    label_mass: Floats
    empty: Any
    truncated: Any


class Reader:
    def __init__(
        self,
        source: Source,
        tokenizer: Any,
        words: dict[str, list[str]],
        wording: Wording,
        multi_label: bool,
        max_length: int,
        prune: float,
        backend: str,
    ) -> None:
        self.source, self.tokenizer, self.multi_label = source, tokenizer, multi_label
        self.words, self.wording, self.max_length, self.prune = words, wording, max_length, prune
        self.embeddings, self._backend = source.output_embeddings(), backend
        answers = _YES_OR_NO if multi_label else words
        self.spellings = Spellings(tokenizer, answers, len(self.embeddings))
        source.check_labels(self.spellings)
        self.shown = [each[0] for each in words.values()]  # the prompt lists each first word
        encoder_decoder = source.config.is_encoder_decoder
        limit = max_length - (0 if encoder_decoder else self.spellings.longest)
        self.prompt = Prompt(wording, self.shown, tokenizer, encoder_decoder, limit)

    def scorers(self, recipes: Sequence[Recipe]) -> list[Scorer]:
        """Recipes that differ only in k share their weights."""
        built: dict[Recipe, Scorer] = {}
        for recipe in recipes:
            if (key := recipe.with_k(None)) not in built:
                built[key] = Scorer(self.spellings, self.embeddings, key, backend=self._backend)
        return [built[recipe.with_k(None)].with_k(recipe.k) for recipe in recipes]

    def evidence(self, text: str, label: str = "") -> Evidence:
        ids = self.prompt.encode(text, label).ids
        return next(self.source.evidence([ids], self.spellings, self.prune)).evidence

    def read(
        self, texts: Sequence[str], scorers: Sequence[Scorer], progress: Progress | None = None
    ) -> Readings:
        asked = self.shown if self.multi_label else [""]
        probs = np.full((len(scorers), len(texts), len(self.shown)), np.nan)
        empty = np.array([not text.strip() for text in texts], dtype=bool)
        label_mass, truncated = np.where(empty, np.nan, 0.0), np.zeros_like(empty)
        progress = progress or (lambda done: None)
        progress(empty.sum())

        pairs = [(row, i) for row in np.flatnonzero(~empty) for i in range(len(asked))]
        for start in range(0, len(pairs), _PROMPTS_AT_ONCE):
            part = np.array(pairs[start : start + _PROMPTS_AT_ONCE])
            encoded = [self.prompt.encode(texts[row], asked[i]) for row, i in part]
            np.logical_or.at(truncated, part[:, 0], [each.truncated for each in encoded])
            prompts = [each.ids for each in encoded]
            for done, evidence, _ in self.source.evidence(prompts, self.spellings, self.prune):
                rows, columns = part[done].T
                found = np.stack([s.probabilities(evidence).cpu().numpy() for s in scorers])
                if self.multi_label:
                    probs[:, rows, columns] = found[..., 1]
                else:
                    probs[:, rows] = found
                mass = scorers[0].label_mass(evidence).cpu().numpy()
                np.add.at(label_mass, rows, mass / len(asked))
                progress(len(done) / len(asked))
        return Readings(probs, label_mass, empty, truncated)


def checked_texts(texts: Iterable[str | None]) -> list[str]:
    """Missing values, as None or as pandas writes them, become empty texts."""
    if isinstance(texts, (str, bytes, dict, set)) or not isinstance(texts, Iterable):
        raise TypeError(f"texts must be a list of strings, got a {type(texts).__name__}")
    if getattr(texts, "ndim", 1) != 1:
        raise TypeError("texts must be one column of strings, got a table")
    result = []
    for position, text in enumerate(texts):
        is_nan = isinstance(text, float) and math.isnan(text)
        if text is None or is_nan or type(text).__name__ == "NAType":
            text = ""
        if not isinstance(text, str):
            raise TypeError(f"texts[{position}] must be a string, got {text!r}")
        # Half an emoji, as a cut in UTF-16 leaves it, would crash the tokenizer.
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        # How a program happened to save the text must not sway the model.
        result.append(text.replace("\r\n", "\n").replace("\xa0", " ").strip())
    return result

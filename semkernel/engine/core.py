"""The engine behind `Classifier` and `Judge`."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from semkernel._utils.arrays import Floats, Ints, checked_count
from semkernel._utils.progress import Progress, no_progress
from semkernel.engine import legibility
from semkernel.engine.open_prompt import OpenVote
from semkernel.engine.predictions import Predictions
from semkernel.engine.question import Question
from semkernel.engine.reading import Distinct, Reader
from semkernel.engine.records import own_words
from semkernel.engine.similarity import Similarity
from semkernel.engine.tally import Asked, Tally, Uncorrected
from semkernel.models import loading, responses
from semkernel.models.classes import Classes
from semkernel.models.encoder import SentenceEncoder
from semkernel.models.options import ModelOptions
from semkernel.models.source import Prefill
from semkernel.ops import validation
from semkernel.scoring.evidence import Evidence
from semkernel.scoring.recipe import Recipe
from semkernel.scoring.scorer import Scorer
from semkernel.scoring.spellings import Spellings
from semkernel.scoring.tempered import TemperedScorer, TemperedVote
from semkernel.scoring.vote_table import Responses, vote_table

Pairs = Mapping[Question, Sequence[int]]  # each question with its texts' positions

_PROMPTS_AT_ONCE = 8192  # bounds the token ids and the hidden states that are held


class Variants(NamedTuple):
    """One question under R recipes, for N texts."""

    questions: list[Question]
    probs: Floats  # [R, N, L], uncorrected; NaN for a text that was not scored
    fullest: Predictions  # under the recipe that asks the most prompts, for its notes
    hidden: Floats | None


class Engine:
    """Asks one model, here or on a server, questions about texts. Threads may share it."""

    def __init__(
        self, model: Any, options: ModelOptions, k: int | None, classes: Classes | None = None
    ) -> None:
        """Loads the model, its tokenizer and any encoder.

        `k` is how many top tokens a server is asked for; `classes`, a trained model's labels.
        """
        self.classes = classes
        validation.check_backend(options.backend)
        for name in ("batch_size", "max_length"):
            if (count := getattr(options, name)) is not None:
                checked_count(name, count)
        self.model_name, self._backend = loading.name_of(model), options.backend
        self.encoder = None
        if options.encoder is not None:
            how = options.device, options.trust_remote_code
            self.encoder = SentenceEncoder(options.encoder, *how)
        self.source = loading.source_for(model, options, k, classes is not None)
        self.tokenizer = loading.tokenizer_for(
            self.model_name, options.tokenizer, options.trust_remote_code
        )
        self.max_length = loading.context_length(self.source, options.max_length)
        if classes:  # a text is cut where it was in training, which only the tokenizer records
            self.max_length = min(self.max_length, self.tokenizer.model_max_length)

    def spell(self, labels: Any, added: Sequence[str] | None = None) -> Spellings:
        """Tokenises the labels in every spelling that this model may write."""
        return Spellings(self.tokenizer, labels, len(self.source.output_embeddings()), added)

    def scorer(
        self, spellings: Spellings, recipe: Recipe, responded: Responses | None = None
    ) -> Scorer:
        """Builds the listed prompts' scorer. It has the tempered vote if no open prompt does."""
        embeddings, backend = self.source.output_embeddings(), self._backend
        if recipe.open_weight or not recipe.is_tempered:
            return Scorer(spellings, embeddings, recipe, backend=backend)
        responded = responded or responses.for_any_prompt(self.source, spellings)
        return TemperedScorer(spellings, embeddings, recipe, responded, self.source.max_k, backend)

    def open_vote(
        self, spellings: Spellings, recipe: Recipe, responded: Responses, other: int | None = None
    ) -> OpenVote:
        """Builds the vote on the open prompt, from the model's responses to the labels' texts."""
        embeddings = self.source.output_embeddings()
        table = vote_table(embeddings, spellings, responded, recipe.tau or 0, other)
        vote = TemperedVote(table, recipe, self.source.max_k, self._backend)
        return OpenVote(vote, responded, recipe.open_weight)

    def similarity(self, texts: Sequence[Sequence[str]]) -> Similarity | None:
        """Prepares the encoder's opinion on labels with these texts, if there is an encoder."""
        return Similarity(self.encoder, texts) if self.encoder else None

    def room_before(self, spellings: Spellings) -> int:
        """Counts the tokens that a prompt may take, if any of these labels is to follow it."""
        return self.max_length - (0 if self.source.config.is_encoder_decoder else spellings.longest)

    def ask(
        self,
        texts: Sequence[str],
        pairs: Pairs,
        progress: Progress | None = None,
        keeps_prefixes: bool = True,
    ) -> dict[Question, Predictions]:
        """Answers each question about its texts.

        Without `keeps_prefixes`, these prompts leave the model's cache to those of earlier calls.
        """
        blocks, probed = defaultdict(list), {each for each in pairs if each.correction.probe}
        distinct = Distinct(texts)
        for block in self._read(distinct, pairs, progress, probed, keeps_prefixes):
            for question, found in block.items():
                probs = question.correction.apply(found.probs, question.multi_label, found.hidden)
                blocks[question].append(found._replace(probs=probs, hidden=np.empty(0)))
        rows = {
            x: np.unique(distinct.places[list(pairs[x])], return_inverse=True)[1] for x in pairs
        }
        return {each: _joined(each, found, rows[each]) for each, found in blocks.items()}

    def compare(
        self,
        texts: Sequence[str],
        question: Question,
        recipes: Sequence[Recipe],
        progress: Progress | None = None,
        with_hidden: bool = False,
    ) -> Variants:
        """Scores a question under several recipes, from one pass over each prompt."""
        tables = {question.scorer.recipe.of_weights(): question.scorer}
        for key in map(Recipe.of_weights, recipes):
            tables[key] = tables.get(key) or self.scorer(question.spellings_for(key), key)
        variants = [question.scored_by(tables[r.of_weights()].with_recipe(r)) for r in recipes]
        fullest = max(variants, key=lambda each: (len(each.prompts()), bool(each.similarity)))
        pairs, distinct = dict.fromkeys(variants, range(len(texts))), Distinct(texts)
        blocks = list(self._read(distinct, pairs, progress, [fullest] * with_hidden))
        rows, own = distinct.places, [block[fullest] for block in blocks]
        probs = np.stack([np.concatenate([b[x].probs for b in blocks])[rows] for x in variants])
        noted = _joined(replace(fullest, min_confidence=0), own, rows)
        if not with_hidden:
            return Variants(variants, probs, noted, None)
        width = max(each.hidden.shape[1] for each in own)  # a block of empty texts has none
        states = [np.pad(x.hidden, ((0, 0), (0, width - x.hidden.shape[1]))) for x in own]
        return Variants(variants, probs, noted, np.concatenate(states)[rows])

    def asked(self, text: str, question: Question, label: int | None = None) -> list[Asked]:
        """Lists the prompts that a text gets. For a shortlist, this runs the model."""
        tally = Tally(question, [text], np.zeros(1), self.embedded([text], [question]), False)
        if question.shortlist:
            Reader(self.source, [text], {tally: [0]}, True).read([1], no_progress)
        return [tally.asked(prompt, [0])[0] for prompt in question.prompts(label)]

    def evidence(self, text: str, asked: Asked, prune: float) -> Evidence:
        """Gives the model's log-probabilities after one prompt."""
        ids, key = [asked.prompt.encode(text).ids], asked.prompt.start
        prefill = Prefill(ids, [asked.spellings], prune, prefix_key=key)
        return next(self.source.evidence(prefill)).evidence.normalised()

    def embedded(self, texts: Sequence[str], questions: Iterable[Question]) -> Tensor:
        """Gives the encoder's vectors `[N, d]`; or `[N, 0]`, if no question needs them."""
        if self.encoder and any(each.similarity for each in questions):
            return self.encoder.embed(list(map(own_words, texts)))
        return torch.empty(len(texts), 0, dtype=torch.float32, device="cpu")

    def _read(
        self,
        distinct: Distinct,
        pairs: Pairs,
        progress: Progress | None,
        with_hidden: Container[Question],
        keeps_prefixes: bool = True,
    ) -> Iterator[dict[Question, Uncorrected]]:
        """Runs the model, and yields each question's results for a block of texts at a time."""
        report = progress or no_progress
        size = max(1, _PROMPTS_AT_ONCE // max((len(each.prompts()) for each in pairs), default=1))
        places = {each: np.unique(distinct.places[list(rows)]) for each, rows in pairs.items()}
        for start in range(0, len(distinct.texts) or 1, size):
            block, tallies = distinct.texts[start : start + size], {}
            lost = np.array([legibility.lost_share(self.tokenizer, own_words(t)) for t in block])
            vectors, copies = self.embedded(block, pairs), distinct.copies[start : start + size]
            for question, own in places.items():
                at = (own[slice(*own.searchsorted([start, start + size]))] - start).tolist()
                given = [block[row] for row in at], lost[at], vectors[at]
                tallies[Tally(question, *given, question in with_hidden)] = at
            is_empty = np.array([not text.strip() for text in block], dtype=bool)
            report(int(copies[is_empty | (lost > legibility.ILLEGIBLE)].sum()))
            Reader(self.source, block, tallies, keeps_prefixes).read(copies.tolist(), report)
            yield {tally.question: tally.result() for tally in tallies}


def _joined(question: Question, blocks: Sequence[Uncorrected], rows: Ints) -> Predictions:
    """Joins the results for distinct texts, and gives these `rows` of them."""
    names = Uncorrected._fields[:-1]  # without the hidden states
    columns = {name: np.concatenate([getattr(x, name) for x in blocks])[rows] for name in names}
    return Predictions(
        list(question.labels),
        multi_label=question.multi_label,
        min_confidence=question.min_confidence,
        **columns,
    )

"""How a tokenizer spells the labels.

A label has words, a word has spellings (leading space, case), and a spelling is a sequence of
tokens. A first token that carries its word is one of the label's *own tokens*, and gathers
neighbours. Every other spelling is a *path*, worth the product of its tokens' probabilities.
All spellings are held in one trie.
"""

import contextlib
import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

from semkernel.errors import InputError
from semkernel.scoring.label_texts import as_listed
from semkernel.scoring.labels import Labels, LabelSet
from semkernel.scoring.text import TextEncoder, added_label_tokens, checked_fast
from semkernel.scoring.trie import Node, Tokens

# A word's tokens depend on what comes before it, so it is spelled after each of these.
_CONTEXTS = (("Answer:", " "), ("Answer:", ""), ("Answer:\n", ""), ("", ""))
# With fewer, `f` would stand for fear. SmolLM2 has 42 such tokens for the GoEmotions labels.
_LETTERS_THAT_CARRY_A_WORD = 4
_PRUNE_FACTOR_BESIDE_VOTE = 10


class _Meaning(NamedTuple):
    label: int
    word: str


class Spellings:
    """The trie of some labels' spellings, with each label's own tokens and the paths.

    Attributes:
        added: the words that are scored as one token that was added to the tokenizer, such as
            `[GOOD]`. By default these are all that can be.
        is_verbatim: whether a word has no spellings in another case.
        prune_factor: what `prune` is multiplied by for these.
    """

    def __init__(
        self,
        tokenizer: Any,
        labels: Labels,
        vocab: int,
        added: Iterable[str] | None = None,
        is_verbatim: bool = False,
    ) -> None:
        self.labels, self.is_verbatim = LabelSet(labels), is_verbatim
        self.words, self.names = self.labels.words, self.labels.names
        self.vocab = vocab
        self.root = Node()
        self.own_tokens: list[list[int]] = [[] for _ in self.names]
        self.tokenizer = tokenizer
        self.prune_factor = 1

        words = chain(*self.words.values()) if added is None else added
        self.added = added_label_tokens(checked_fast(tokenizer), words)
        encoder = TextEncoder(tokenizer, self.added.values())
        self._contexts = {context: encoder.encode(context) for context, _ in _CONTEXTS}
        spellings = self._spell(encoder)
        self.longest = max(map(len, spellings))
        for tokens in sorted(spellings, key=len):
            self.root.insert(tokens, spellings[tokens].label)
        carriers = {
            tokens[0] for tokens, (_, word) in spellings.items() if self._carries(tokens, word)
        }
        self.paths: dict[int, Node] = {}
        for token, node in self.root.children.items():
            if token in carriers and len(node.labels_below) == 1:
                self.own_tokens[min(node.labels_below)].append(token)
            else:
                self.paths[token] = node

    def among(self, labels: Iterable[int]) -> "Spellings":
        """Gives a copy for a prompt that lists the labels at these places, beside the vote.

        A model that has begun one of them goes on to copy it. So a spelling ends as soon as it
        leads to one label and has four letters, which saves most further passes. More is pruned,
        since that prompt gives only a part of the answer.
        """
        other, kept = copy.copy(self), set(labels)
        other.root = self.root.among(kept, self._has_letters_enough)
        other.prune_factor = _PRUNE_FACTOR_BESIDE_VOTE
        other.own_tokens = [ids if i in kept else [] for i, ids in enumerate(self.own_tokens)]
        other.paths = {t: node for t, node in other.root.children.items() if t in self.paths}
        return other

    def in_prose(self) -> "Spellings":
        """Gives the spellings of "order status" in place of `ORDER_STATUS`'s."""
        prose = as_listed([word for word in chain(*self.words.values()) if word not in self.added])
        words = {name: [prose.get(word, word) for word in own] for name, own in self.words.items()}
        if words != self.words:
            with contextlib.suppress(InputError):  # two of them may have become alike
                return Spellings(self.tokenizer, words, self.vocab, self.added)
        return self

    def verbatim(self) -> "Spellings":
        """Gives each word in its own case alone, for a shortlist. Its trie is then tiny."""
        return Spellings(self.tokenizer, self.words, self.vocab, self.added, is_verbatim=True)

    def as_given(self, with_space: bool) -> list[Tokens]:
        """Each label's name as tokens. One that the model cannot write gets its first word."""
        encoder = TextEncoder(self.tokenizer, self.added.values())
        contexts = _CONTEXTS if with_space else (*_CONTEXTS[2:], *_CONTEXTS[:2])
        return [
            next(
                tokens
                for word in (name.strip(), words[0])
                for tokens in self._after(contexts, encoder, word)
            )
            for name, words in self.words.items()
        ]

    def piece(self, token: int) -> str:
        """A token's text without the space around it."""
        return str(self.tokenizer.decode([token])).strip()

    def is_fragment(self, first: Node) -> bool:
        """Whether a first token is a mere letter or two of its word."""
        piece = self.piece(first.tokens[0])
        words = [
            part.lower()
            for i in first.labels_below
            for w in self.words[self.names[i]]
            for part in w.split()[:1]
        ]
        return piece.isascii() and piece.isalpha() and len(piece) < 3 and piece.lower() not in words

    def _spell(self, encoder: TextEncoder) -> dict[Tokens, _Meaning]:
        """Each spelling's label and word. A word as given beats another word's change of case."""
        given: dict[Tokens, _Meaning] = {}
        recased: dict[Tokens, dict[int, str]] = defaultdict(dict)
        for label, (name, words) in enumerate(self.words.items()):
            for word in words:
                sequences = list(self._sequences(encoder, word, label))
                if not sequences:
                    raise InputError(
                        f"the model has no tokens for {word!r} (label {name!r}); "
                        "give the label another word"
                    )
                for tokens in sequences:
                    other = given.setdefault(tokens, _Meaning(label, word)).label
                    if other != label:
                        raise InputError(
                            f"the labels {self.names[other]!r} and {name!r} tokenise alike; "
                            "give one of them another word"
                        )
                variants = word.lower(), word[0].upper() + word[1:], word.title(), word.upper()
                for variant in () if self.is_verbatim else dict.fromkeys(variants):
                    is_new = variant != word
                    for tokens in self._sequences(encoder, variant, label) if is_new else ():
                        recased[tokens][label] = variant
        unclaimed = {
            t: _Meaning(*by.popitem())
            for t, by in recased.items()
            if len(by) == 1 and t not in given
        }
        return given | unclaimed

    def _sequences(self, encoder: TextEncoder, word: str, label: int) -> Iterator[Tokens]:
        """The ways to write one of a label's words."""
        return self._after(_CONTEXTS, encoder, word)

    def _after(
        self, contexts: Iterable[tuple[str, str]], encoder: TextEncoder, word: str
    ) -> Iterator[Tokens]:
        """Yields a word's tokens after each context, unless they merge with it or are unknown."""
        for context, space in contexts:
            before, both = self._contexts[context], encoder.encode(context + space + word)
            tokens = both[len(before) :]
            unknown = self.tokenizer.unk_token_id in tokens
            if (
                both[: len(before)] == before
                and tokens
                and not unknown
                and max(tokens) < self.vocab
            ):
                yield tuple(tokens)

    def _has_letters_enough(self, tokens: Tokens) -> bool:
        letters = sum(map(str.isalpha, self.tokenizer.decode(list(tokens))))
        return letters >= _LETTERS_THAT_CARRY_A_WORD

    def _carries(self, tokens: Tokens, word: str) -> bool:
        """Whether a spelling's first token is enough of its word to stand for it."""
        if len(tokens) == 1:
            return True
        piece = self.piece(tokens[0])
        return (
            len(word.split()) == 1
            and sum(map(str.isalpha, piece)) >= _LETTERS_THAT_CARRY_A_WORD
            and 2 * len(piece) >= len(word)
        )


class ClassSpellings(Spellings):
    """The labels of a text-classification model. Each one's class number is its only token."""

    def __init__(self, labels: LabelSet, numbers: Iterable[int]) -> None:
        self.labels, self.words, self.names = labels, labels.words, labels.names
        self.own_tokens = [[number] for number in numbers]
        self.root, self.paths = Node(), {}

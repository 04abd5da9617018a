"""A trie of the labels' spellings, with a token on each edge."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

Tokens = tuple[int, ...]


@dataclass(eq=False)
class Node:
    """The spellings that begin with `tokens`."""

    tokens: Tokens = ()
    children: dict[int, "Node"] = field(default_factory=dict)
    label: int | None = None  # of the spelling that ends here
    shorter_label: int | None = None  # of the longest spelling that ends before here
    labels_below: set[int] = field(default_factory=set)

    def insert(self, tokens: Tokens, label: int) -> None:
        """Adds a spelling. Shorter ones must come first, or `shorter_label` would miss them."""
        node = self
        for token in tokens:
            shorter = node.shorter_label if node.label is None else node.label
            node = node.children.setdefault(
                token, Node((*node.tokens, token), shorter_label=shorter)
            )
            node.labels_below.add(label)
        node.label = label

    def among(self, labels: set[int], is_telling: Callable[[Tokens], bool]) -> "Node":
        """Gives a copy with only these labels, whose spellings end where they tell which it is."""
        below = self.labels_below & labels
        label, shorter = (n if n in labels else None for n in (self.label, self.shorter_label))
        if len(below) == 1 and label is None and shorter not in below and is_telling(self.tokens):
            return Node(self.tokens, {}, min(below), shorter, below)
        kept = {
            token: child.among(labels, is_telling)
            for token, child in self.children.items()
            if not child.labels_below.isdisjoint(labels)
        }
        return Node(self.tokens, kept, label, shorter, below)

    def at(self, tokens: Tokens) -> "Node":
        return self.children[tokens[0]].at(tokens[1:]) if tokens else self

    def ways_on(self) -> dict[int, list[int]]:
        """For each label below, the next tokens that lead to it, those of short spellings first."""
        ways = defaultdict(list)
        for token, child in self.children.items():
            for label in child.labels_below:
                ways[label].append(token)
        return ways

"""The texts that say what each label means: its words, its description and its examples."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

from semkernel.scoring.labels import LabelSet, says_nothing

# Model-written, and meant to fit no label. They show what a text gets by chance.
UNRELATED = (
    "The ladder is leaning against the shed.",
    "How deep do otters dive?",
    "She folded the blanket twice.",
    "Which glue works on leather?",
    "Moss grows on the north wall.",
    "tell me who invented the zipper",
    "My cousin collects old buttons.",
    "Why do onions have layers?",
    "The third drawer sticks in winter.",
    "show me how to braid a rope",
    "He wore a green scarf on Tuesday.",
    "Is a walnut heavier than an acorn?",
    "Two pigeons sat on the statue.",
    "i need a longer shoelace",
    "The pottery class meets upstairs.",
    "What rhymes with marble?",
)
_JOINT = re.compile(r"_+|(?<=[a-z]{2})(?=[A-Z][a-z])|(?<=[^\W\d]{2})[.:](?=[^\W\d]{2})")
_LONGEST_ACRONYM = 4


def as_prose(word: str) -> str:
    """Writes `ORDER_STATUS`, `orderStatus` or `order.status` as "order status"."""
    spaced = " ".join(_JOINT.sub(" ", word).split()) or word
    is_code = _JOINT.search(word) or (word.isupper() and len(word) > _LONGEST_ACRONYM)
    return spaced.lower() if is_code else word


def as_listed(words: Sequence[str]) -> dict[str, str]:
    """Maps words such as `IT_SUPPORT` to "IT support", which takes a model far fewer tokens.

    A model reads these as they stand, so unlike `as_prose` it leaves `PayPal` and `Node.js` alone,
    and capitals too unless some label has several words in them.
    """

    def rewritten(word: str) -> str:
        parts = word.replace("_", " ").split()
        is_code = word.isupper() and (len(parts) > 1 or len(word) > _LONGEST_ACRONYM)
        return " ".join(x.lower() if is_code and x.isalpha() and len(x) > 2 else x for x in parts)

    are_code = any("_" in word or (word.isupper() and " " in word) for word in words)
    return {word: (are_code and rewritten(word)) or word for word in words}


def texts_of(
    labels: LabelSet,
    descriptions: Mapping[str, str] | None = None,
    examples: Iterable[tuple[str, str]] = (),
    other: str | None = None,
) -> list[list[str]]:
    """Gives each label's texts; or none for any, if one of them has only a code such as 3 or B.

    The label called `other` needs none, and gets none.
    """
    words = {name: each for name, each in labels.words.items() if name != other}
    if says_nothing(chain(*words.values()), has_question=False):
        are_codes = says_nothing(words, has_question=False)
        words = {name: [] if are_codes else [name] for name in words}
    texts = {name: list(map(as_prose, each)) for name, each in words.items()}
    for text, name in (*((t, n) for n, t in (descriptions or {}).items()), *examples):
        if name in texts and text.strip():
            texts[name].append(text)
    kept = texts if all(texts.values()) else {}
    return [kept.get(name, []) for name in labels.names]

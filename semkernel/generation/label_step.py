"""The step at which a label begins, where both steering processors get their probabilities."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from semkernel._utils.tensors import columns_of
from semkernel.generation.states import Undecided, Writing
from semkernel.scoring.paths import Extend, FirstTokens, path_scores
from semkernel.scoring.scorer import LabelScores, Scorer

_LOGITS_AT_ONCE = 1 << 23  # of continuations: 32 MB


class LabelStep:
    """Scores one field's labels, and sets rows on their way to one.

    Attributes:
        width: the columns of a row's scores, which `as_table` lays out.
    """

    def __init__(self, scorer: Scorer, prune: float, skips_a_space: bool = False) -> None:
        """With `skips_a_space`, a prompt that ends in a space is read without it."""
        self.scorer, self._prune, self._skips_a_space = scorer, prune, skips_a_space
        self.width = len(scorer.spellings.names) + 1
        self._firsts = list(scorer.spellings.root.children)
        self._first_ids = torch.tensor(self._firsts, device=scorer.own.device)

    def score(self, logits: Tensor, extend: Extend | None, may_guess: bool = False) -> Tensor:
        """Gives the labels' probabilities and their mass, `[B, width]` on the CPU.

        Without `extend`, spellings of several tokens are estimated.
        """
        scorer, logits = self.scorer, self.scorer.within_reach(logits)
        reading = scorer.read(logits)
        followed = [scorer.spellings] * len(logits)
        firsts = FirstTokens(followed, self._firsts, columns_of(logits, self._first_ids))
        at_once = max(1, _LOGITS_AT_ONCE // logits.shape[1])
        prune = self._prune if extend else math.inf
        [paths] = path_scores([firsts], extend or _never, prune, at_once, may_guess)
        return as_table(scorer.score_reading(reading, paths.float()))

    def first_log_probs(self, logits: Tensor) -> Tensor:
        """Gives the log-probabilities of the tokens with which the labels' spellings begin."""
        log_probs = self.scorer.within_reach(logits).float().log_softmax(-1)
        return columns_of(log_probs, self._first_ids)

    def is_stray_space(self, token: int) -> bool:
        """Whether this, as a prompt's last token, is a space that the labels bring themselves.

        A model has seldom seen a word after such a token, and answers quite differently.
        """
        if not self._skips_a_space:
            return False
        spellings = self.scorer.spellings
        after = spellings.root.children.get(token)  # digits do follow a bare space
        is_needed = after is not None and len(after.labels_below) == len(spellings.names)
        return is_space(spellings.tokenizer, token) and not is_needed

    def decide(
        self, state: Undecided, scores: Tensor, logits: Tensor, last_tokens: Sequence[int]
    ) -> list[Writing]:
        """Gives each row its ways. They begin with a space if the model would write one."""
        probs = scores[:, :-1].nan_to_num(1.0).tolist()
        styles = [0] * len(probs)
        if len(state.styles) > 1:
            firsts = [list({way.tokens[0] for way in ways}) for ways in state.styles]
            spaced, bare = (logits[:, tokens].float().logsumexp(-1) for tokens in firsts)
            tokenizer = self.scorer.spellings.tokenizer
            pairs = zip((bare > spaced).tolist(), last_tokens, strict=True)
            styles = [int(is_bare or is_space(tokenizer, last)) for is_bare, last in pairs]
        return [Writing(state.styles[style], p) for style, p in zip(styles, probs, strict=True)]


def as_table(scored: LabelScores) -> Tensor:
    """`[B, L + 1]` on the CPU: each label's probability, and then the label mass."""
    return torch.column_stack([scored.scores.softmax(-1), scored.label_mass]).cpu()


def is_space(tokenizer: Any, token: int) -> bool:
    name = tokenizer.convert_ids_to_tokens(token) if token >= 0 else None
    return name is not None and not name.strip(" Ġ▁")  # GPT-2's notation, and SentencePiece's


def _never(_: Any) -> Tensor:
    raise AssertionError("every branch is pruned")

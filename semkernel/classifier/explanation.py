"""Which tokens voted for which label, and how much."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from semkernel.backends.pytorch import top_tokens
from semkernel.scoring.evidence import Evidence
from semkernel.scoring.scorer import Scorer

_SMALLEST_SHOWN = 5e-4  # a smaller share would print as 0.0%


class Ballot(NamedTuple):
    """A row of `Explanation.votes`."""

    token: str | None
    label: str
    probability: float
    weight: float
    share: float


@dataclass
class Explanation:
    """What `Classifier.explain` returns. It prints as a table.

    Attributes:
        prediction: as `Classifier.predict` gives it.
        probs: each label's probability, by name.
        label_mass: the probability that the model put on the labels' own spellings.
        votes: named tuples, largest share first, of `token` (None for all of a label's spellings
            of several tokens), `label` (with `multi_label`, such as "joy: yes"), the token's
            `probability`, its `weight` (1 for an own token), and its `share` of all the votes
            before any softening or calibration.

    Example:
        >>> import semkernel as sk
        >>> clf = sk.Classifier("google/flan-t5-small", ["positive", "negative"])
        >>> found = clf.explain("A wonderful film.")
        >>> found.prediction, found.votes[0].weight
        ('positive', 1.0)
    """

    prediction: Any
    probs: dict[str, float]
    label_mass: float
    votes: list[Ballot]

    def __str__(self) -> str:
        lines = [f"{self.prediction}  (label mass {self.label_mass:.2f})"]
        lines += [
            f"{vote.share:7.1%}  {vote.token or '(several tokens)'!r:20} -> {vote.label}"
            f"  (p {vote.probability:.3f}, weight {vote.weight:.2f})"
            for vote in self.votes
            if vote.share >= _SMALLEST_SHOWN
        ]
        return "\n".join(lines)


def ballots(scorer: Scorer, evidence: Evidence, tokenizer: Any, prefix: str = "") -> list[Ballot]:
    """For the first row of `evidence`."""
    log_probs, names = evidence.log_probs[:1], scorer.spellings.names
    top = top_tokens(log_probs, min(scorer.recipe.k or log_probs.shape[1], log_probs.shape[1]))[0]
    tokens, weights = scorer.terms(top)
    probs = log_probs[0].cpu()[tokens.cpu()].double().exp().tolist()
    found = [
        Ballot(
            tokenizer.decode([int(tokens[i])]), names[label], probs[i], weights[i, label].item(), 0
        )
        for i, label in weights.nonzero().tolist()
    ]
    paths = evidence.log_paths[0].cpu().to(torch.float64).exp().tolist()
    found += [Ballot(None, name, p, 1.0, 0) for name, p in zip(names, paths, strict=True)]
    total = sum(each.probability * each.weight for each in found)
    votes = [
        each._replace(label=prefix + each.label, share=each.probability * each.weight / total)
        for each in found
        if each.probability > 0
    ]
    return sorted(votes, key=lambda vote: -vote.share)

"""Which tokens voted for which label, and how much."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from semkernel._utils import extras, notebook
from semkernel.backends.pytorch import top_tokens
from semkernel.engine.core import Engine
from semkernel.engine.question import Question
from semkernel.scoring.evidence import Evidence
from semkernel.scoring.labels import name_of
from semkernel.scoring.scorer import Scorer

_SMALLEST_SHOWN = 5e-4  # a smaller share would print as 0.0%
_MOST_ROWS = 20  # in each of a notebook's tables
_LONGEST_PROMPT = 5000  # characters, in a notebook


class TokenVote(NamedTuple):
    """A row of `Explanation.votes`."""

    token: str | None
    label: Any
    probability: float
    weight: float
    share: float


class PromptVotes(NamedTuple):
    """An entry of `Explanation.prompts`."""

    prompt: str
    share: float
    label_mass: float
    votes: list[TokenVote]


@dataclass
class Explanation:
    """What `Classifier.explain` returns. It prints as a table, and a notebook shows one.

    Attributes:
        prediction: as `Classifier.predict` gives it.
        probs: each label's probability.
        label_mass: the probability that the model put on the labels' own spellings.
        votes: named tuples, largest share first, of `token` (None for all of a label's spellings
            of several tokens), `label` (with `multi_label`, such as "joy: yes"), the token's
            `probability`, its `weight` (up to 1, for an own token), and its `share` of all the
            prompts' votes before any softening or correction.
        prompts: a named tuple for each prompt, of the `prompt`, its `share` of the votes, its
            `label_mass` and its own `votes`.
        correction: what `fit` applies after the votes, if anything.

    Example:
        >>> import semkernel as sk
        >>> clf = sk.Classifier("google/flan-t5-small", ["positive", "negative"])
        >>> found = clf.explain("A wonderful film.")
        >>> found.votes[0].token, found.prompts[0].votes[0].weight
        ('positive', 1.0)
        >>> found.to_frame().groupby("label")["share"].sum().idxmax()
        'positive'
    """

    prediction: Any
    probs: dict[Any, float]
    label_mass: float
    votes: list[TokenVote]
    prompts: list[PromptVotes]
    correction: str | None = None

    def __str__(self) -> str:
        lines = [f"{self.prediction}  (label mass {self.label_mass:.2f})"]
        if len(self.prompts) < 2:
            lines += _table(self.votes)
        else:
            for number, asked in enumerate(self.prompts, 1):
                lines += [f"prompt {number}: {asked.share:.1%} of the votes", *_table(asked.votes)]
        if self.correction:
            lines.append(f"then corrected by {self.correction}")
        return "\n".join(lines)

    def to_frame(self) -> Any:
        """The votes, largest share first. It needs pandas.

        Returns:
            A DataFrame of `token`, `label`, `probability`, `weight` and `share`, and the `prompt`
            after which the token voted, counted from 1.

        Raises:
            ImportError: pandas is not installed.
        """
        extras.require("pandas", "to_frame")
        import pandas as pd

        rows = [(*vote, number) for number, vote in self._numbered_votes()]
        frame = pd.DataFrame(rows, columns=[*TokenVote._fields, "prompt"], dtype=object)
        return frame.astype({"probability": float, "weight": float, "share": float, "prompt": int})

    def _repr_html_(self) -> str:
        chosen = self.prediction if isinstance(self.prediction, list) else [self.prediction]
        names = notebook.shortened(", ".join(filter(None, map(name_of, chosen))) or "No label")
        likeliest = sorted(self.probs.items(), key=lambda pair: -pair[1])
        labels = [[name_of(label), notebook.Bar(p)] for label, p in likeliest]
        votes = [
            [notebook.Bar(v.share), _token(v), name_of(v.label), v.probability, v.weight, number]
            for number, v in self._numbered_votes()
            if v.share >= _SMALLEST_SHOWN
        ]
        prompts = [
            notebook.folded(
                f"Prompt {number}: {asked.share:.1%} of the votes",
                notebook.shortened(asked.prompt, _LONGEST_PROMPT),
            )
            for number, asked in enumerate(self.prompts, 1)
        ]
        corrected = f", corrected by {self.correction}" if self.correction else ""
        return notebook.page(
            notebook.paragraph(f"{names} (label mass {self.label_mass:.2f}){corrected}"),
            _first_rows(["label", "probability"], labels),
            _first_rows(["share", "token", "label", "probability", "weight", "prompt"], votes),
            *prompts,
        )

    def _numbered_votes(self) -> list[tuple[int, TokenVote]]:
        pairs = [(n, vote) for n, asked in enumerate(self.prompts, 1) for vote in asked.votes]
        return sorted(pairs, key=lambda pair: -pair[1].share)


def explain(engine: Engine, question: Question, text: str) -> Explanation:
    """Classifies a text, and takes each label's part of each prompt apart into tokens' votes."""
    n_askings, n_prompts = len(question.listed), len(question.prompts(0))
    votes: list[list[TokenVote]] = [[] for _ in range(n_prompts)]
    shares, masses = torch.zeros(2, n_prompts, dtype=torch.float64)
    for asking in range(n_askings):
        labels, prompts = question.labels, question.prompts(asking)
        if question.multi_label:
            labels = [f"{name_of(labels[asking])}: {answer}" for answer in ("no", "yes")]
        evidence = [engine.evidence(text, question, prompt) for prompt in prompts]
        scores, label_mass, counted = zip(*map(question.score, prompts, evidence), strict=True)
        parts = question.contributions(torch.stack(scores))
        parts = parts.flatten().softmax(0).view(n_prompts, -1).nan_to_num()
        shares += parts.sum(1) / n_askings
        masses += torch.cat(label_mass) / n_askings
        for i, own in enumerate(votes):
            own += _token_votes(question.scorer, labels, evidence[i], counted[i], parts[i])
    shown = [prompt.encode(text).string for prompt in question.prompts(0)]
    asked = list(
        map(PromptVotes, shown, shares.tolist(), masses.tolist(), map(_largest_first, votes))
    )
    result = engine.ask([text], {question: [0]})[question]
    return Explanation(
        result.prediction[0],
        dict(zip(question.labels, result.probs[0].tolist(), strict=True)),
        float(result.label_mass[0]),
        _largest_first([vote for each in votes for vote in each]),
        asked,
        str(question.correction) if question.correction else None,
    )


def _token_votes(
    scorer: Scorer, labels: list[Any], whole: Evidence, counted: Evidence, parts: torch.Tensor
) -> list[TokenVote]:
    """Divides each label's part among its voters, for one row of log-probabilities.

    What a token has lost between the `whole` and the `counted` evidence comes off its weight.
    """
    vocab = counted.logits.shape[1]
    top = top_tokens(counted.logits, min(scorer.recipe.k or vocab, vocab))[0]
    tokens, weights = (each.cpu() for each in scorer.token_weights(counted.logits, top))
    probs, kept = (each.logits[0].cpu()[tokens].double().exp() for each in (whole, counted))
    weights = (weights * (kept / probs)[:, None]).nan_to_num()
    # Each label's paths vote as one more token.
    paths = counted.log_paths[0].cpu().double().exp()
    probs, weights = torch.cat([probs, paths]), torch.cat([weights, (paths > 0).diag()])
    amounts = (probs[:, None] * weights).nan_to_num()
    shares, decode = parts * amounts / amounts.sum(0), scorer.spellings.tokenizer.decode
    return [
        TokenVote(
            decode([int(tokens[i])]) if i < len(tokens) else None,
            labels[j],
            *(float(each) for each in (probs[i], weights[i, j], shares[i, j])),
        )
        for i, j in weights.nonzero().tolist()
    ]


def _largest_first(votes: list[TokenVote]) -> list[TokenVote]:
    return sorted(votes, key=lambda vote: -vote.share)


def _token(vote: TokenVote) -> str:
    return repr(vote.token or "(several tokens)")


def _first_rows(header: list[str], rows: list[list[Any]]) -> str:
    rest = [[f"{len(rows) - _MOST_ROWS:,} more"]] * (len(rows) > _MOST_ROWS)
    return notebook.table(header, rows[:_MOST_ROWS] + rest)


def _table(votes: list[TokenVote]) -> list[str]:
    return [
        f"{vote.share:7.1%}  {_token(vote):20} -> {vote.label}"
        f"  (p {vote.probability:.3f}, weight {vote.weight:.2f})"
        for vote in votes
        if vote.share >= _SMALLEST_SHOWN
    ]

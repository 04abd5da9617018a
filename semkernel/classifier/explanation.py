"""Which tokens voted for which label, and how much."""

from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from semkernel._utils import extras, notebook
from semkernel.engine.core import Engine
from semkernel.engine.question import Question
from semkernel.scoring.evidence import Evidence
from semkernel.scoring.labels import name_of
from semkernel.scoring.scorer import Voters

_SMALLEST_SHOWN = 5e-4  # a smaller share would print as 0.0%
_MOST_ROWS = 20  # in each table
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
            `probability`, its `weight` (about 1 for an own token), and its `share` of the result
            before any correction. What comes from no token is named in brackets, as "(encoder)"
            is, whose weight is the cosine.
        prompts: a named tuple for each prompt, of the `prompt`, its `share` of the votes, its
            `label_mass` and its own `votes`. An encoder and `other` each add one.
        correction: what `fit` applies after the votes, if anything.

    Examples:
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
    vectors = engine.embedded([text], [question])
    askings = [_parts(engine, question, text, vectors, n) for n in range(len(question.listed))]
    asked = [
        PromptVotes(
            same[0].prompt,
            fmean(each.share for each in same),
            fmean(each.label_mass for each in same),
            _largest_first([vote for each in same for vote in each.votes]),
        )
        for same in zip(*askings, strict=True)
    ]
    result = engine.ask([text], {question: [0]})[question]
    return Explanation(
        result.prediction[0],
        dict(zip(question.labels, result.probs[0].tolist(), strict=True)),
        float(result.label_mass[0]),
        _largest_first([vote for each in asked for vote in each.votes]),
        asked,
        str(question.correction) if question.correction else None,
    )


def _parts(
    engine: Engine, question: Question, text: str, vectors: Tensor, asking: int
) -> list[PromptVotes]:
    """Explains each part of `Question.contributions`; with `multi_label`, for one label."""
    labels, prompts = question.labels, question.prompts(asking)
    if question.multi_label:
        labels = [f"{name_of(labels[asking])}: {answer}" for answer in ("no", "yes")]
    asked = engine.asked(text, question, asking)
    evidence = [engine.evidence(text, each, question.prune) for each in asked]
    scores, masses = zip(*map(question.score, prompts, evidence), strict=True)
    parts = question.contributions(torch.stack(scores), vectors)[:, 0]
    parts, found = parts.flatten().softmax(0).view(parts.shape).nan_to_num(), []
    for prompt, shown, own, part, mass in zip(
        prompts, asked, evidence, parts, masses, strict=False
    ):
        votes = _token_votes(engine, labels, own, question.voters(prompt, own), part)
        found.append(
            PromptVotes(shown.prompt.encode(text).string, float(part.sum()), float(mass), votes)
        )
    if question.similarity:
        about = f"the encoder {question.similarity.name}"
        cosines = question.similarity.cosines(vectors)
        found.append(_without_tokens(about, "(encoder)", labels, parts[len(found)], cosines[0]))
    if len(found) < len(parts):
        about = "how little the text matches any label"
        found.append(_without_tokens(about, "(no match)", labels, parts[-1], parts[-1] * 0))
    return found


def _token_votes(
    engine: Engine, labels: list[Any], evidence: Evidence, voters: Voters, part: Tensor
) -> list[TokenVote]:
    """Divides each label's part among its voters. Its paths vote as one more token."""
    paths = evidence.log_paths[0].cpu().double().exp()
    probs = torch.cat([evidence.logits[0].cpu()[voters.tokens].double().exp(), paths])
    weights = torch.cat([voters.weights, torch.eye(len(labels), device="cpu")])
    amounts = torch.cat([voters.amounts, voters.of_paths.diag()]).nan_to_num()
    tokens = [*map(engine.tokenizer.decode, voters.tokens[:, None].tolist()), *[None] * len(labels)]
    shares = part * amounts / amounts.sum(0)
    rows, columns = at = (shares > 0).nonzero(as_tuple=True)
    figures = (each.tolist() for each in (rows, columns, probs[rows], weights[at], shares[at]))
    votes = [TokenVote(tokens[i], labels[j], *rest) for i, j, *rest in zip(*figures, strict=True)]
    unvoted = part.where(amounts.sum(0) == 0, 0)  # every label starts with a few votes
    return votes + _without_tokens("", "(no token)", labels, unvoted, unvoted * 0).votes


def _without_tokens(
    about: str, name: str, labels: list[Any], part: Tensor, weights: Tensor
) -> PromptVotes:
    """Presents a part of the result that no token gave, such as the encoder's, as votes."""
    rows = zip(labels, (part / part.sum()).tolist(), weights.tolist(), part.tolist(), strict=True)
    votes = [TokenVote(name, *row) for row in rows if row[-1] > 0]
    return PromptVotes(f"({about})", float(part.sum()), 0.0, votes)


def _largest_first(votes: list[TokenVote]) -> list[TokenVote]:
    return sorted(votes, key=lambda vote: -vote.share)


def _token(vote: TokenVote) -> str:
    return repr(vote.token or "(several tokens)")


def _first_rows(header: list[str], rows: list[list[Any]]) -> str:
    rest = [[f"{len(rows) - _MOST_ROWS:,} more"]] * (len(rows) > _MOST_ROWS)
    return notebook.table(header, rows[:_MOST_ROWS] + rest)


def _table(votes: list[TokenVote]) -> list[str]:
    """Gives a line for each of the largest votes, and one for all the others."""
    shown = [vote for vote in votes[:_MOST_ROWS] if vote.share >= _SMALLEST_SHOWN]
    lines = [
        f"{vote.share:7.1%}  {_token(vote):20} -> {vote.label}"
        f"  (p {vote.probability:.3f}, weight {vote.weight:.2f})"
        for vote in shown
    ]
    rest = [vote.share for vote in votes[len(shown) :]]
    if sum(rest) >= _SMALLEST_SHOWN:
        lines.append(f"{sum(rest):7.1%}  {len(rest):,} smaller votes")
    return lines

"""How classifiers that 0.2 saved combine their prompts. Their files must give what they gave.

Their open prompt counts the labels' own tokens, and so needs `prior`: each label's probability
there when there is no text.
"""

import math

import torch
from torch import Tensor

from semkernel.engine.pooling import averaged
from semkernel.scoring.evidence import Evidence
from semkernel.scoring.scorer import Scorer

_RANK = 50


def above_rank(evidence: Evidence) -> Evidence:
    """Keeps what each first token has over the 50th, or over the last that a server showed."""
    log_probs = evidence.normalised().logits
    top, tokens = log_probs.topk(min(_RANK, log_probs.shape[1]))
    last = top.masked_fill(top.isneginf(), math.inf).amin(1, keepdim=True)
    kept = torch.full_like(log_probs, -math.inf, dtype=torch.float32)
    kept.scatter_(1, tokens, (top.exp() - last.exp()).clamp(min=0).log().float())
    # A row without a distribution has NaN for every label, whichever tokens were on top.
    return Evidence(kept, torch.full_like(evidence.log_paths, -math.inf) + 0 * last, True)


def with_open(scores: Tensor, prior: list[float], scorer: Scorer) -> Tensor:
    """Adds the open prompt to the listed one, by the Gini impurity of that, as `pooling` adds.

    A label without an own token keeps the listed prompt's share, and the others divide the rest.
    """
    listed, log_prior = averaged(scores[0]), scores.new_tensor(prior).log()
    has_own_token = torch.tensor(list(map(bool, scorer.spellings.own_tokens)), device="cpu")
    weight = scorer.recipe.open_weight * (1 - (2 * listed).exp().sum(-1, keepdim=True)).clamp(min=0)
    bias = log_prior - log_prior[has_own_token].mean()
    parts = torch.stack([listed, scores[-1] - bias + weight.log()])
    before = listed[:, has_own_token].logsumexp(1)
    after = parts[..., has_own_token].logsumexp((0, 2))
    parts[..., has_own_token] += (before - after).nan_to_num(0, neginf=-math.inf)[:, None]
    return parts


def softened(scores: Tensor, label_mass: Tensor, softening: float) -> Tensor:
    """Flattens each row of `[N, L]` as far as the model strays from the labels."""
    doubt = (1 - label_mass).clamp(min=0).sqrt()[:, None]
    return scores / (1 + softening * doubt * (1 + math.log(max(scores.shape[1], 2) / 2)))

"""The route for any device, and every backend's backward pass.

It takes the kernels' three passes in PyTorch operations: group maxima, a two-stage top k, and a
shifted sum of votes. It copies each block of rows at least once, where the kernels copy nothing.
No shape depends on the data and nothing synchronises, so it can be traced and captured.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from semkernel._utils.tensors import row_blocks, widest_float
from semkernel.backends.base import Cosines, Launcher, Lookup, Result, ScaledWeights, Shape, Tiles

_GROUP = 64  # near sqrt(V / k) at the default sizes, as in the kernels


class _Votes(NamedTuple):
    probs: Tensor  # [B, L]
    log_votes: Tensor  # [B, 1], relative to each row's largest logit


def unsupported_reason(shape: Shape) -> str | None:
    return None


def launcher(shape: Shape) -> Launcher:
    solve = fused if shape.is_fused else prepared
    return lambda logits, of: solve(logits, of.weights, of.label_ids, shape)


def fused(logits: Tensor, cosines: Cosines, label_ids: Tensor, shape: Shape) -> Result:
    """Computes the fused form in differentiable PyTorch operations."""
    vocab = logits.shape[1]
    # Raising on a bad label would synchronise, so it is clamped here and gives NaN at the end.
    safe_ids = label_ids.clamp(0, vocab - 1)
    labels_valid = (safe_ids == label_ids).all() & (cosines.embeddings[safe_ids] != 0).any(-1).all()
    lookup = cosines.lookup(safe_ids)
    if shape.k == vocab:  # every row has the same voters
        everyone = lookup(torch.arange(vocab, device=logits.device)[None])
        probs, totals = _vote(logits, lambda _: everyone, safe_ids, shape)
    else:
        probs, totals = _vote(logits, lookup, safe_ids, shape)
    return Result(probs.where(labels_valid, torch.nan), totals)


def prepared(logits: Tensor, table: Tiles, label_ids: Tensor, shape: Shape) -> Result:
    """Computes the prepared form in differentiable PyTorch operations."""
    safe_ids = label_ids.clamp(0, logits.shape[1] - 1)
    probs, totals = _vote(logits, table.lookup(safe_ids), safe_ids, shape)
    return Result(probs.where((safe_ids == label_ids).all(), torch.nan), totals)


def top_tokens(logits: Tensor, k: int) -> Tensor:
    """Ids `[B, k]` of the best tokens, the lower id winning a tie, which `topk` leaves open."""
    logits = logits.detach()
    batch, vocab = logits.shape
    if k == vocab:
        return torch.arange(vocab, device=logits.device).expand(batch, vocab)
    # The k best groups hold the k best tokens, and two short sorts beat one long one.
    groups = torch.nn.functional.pad(logits, (0, -vocab % _GROUP), value=-math.inf)
    best_groups = _stable_top(groups.unflatten(1, (-1, _GROUP)).amax(-1), k).sort().values
    within = torch.arange(_GROUP, device=logits.device)
    candidates = (best_groups[..., None] * _GROUP + within).flatten(1)
    return candidates.gather(1, _stable_top(groups.gather(1, candidates), k)).clamp(max=vocab - 1)


def _vote(logits: Tensor, lookup: Lookup, label_ids: Tensor, shape: Shape) -> Result:
    probs, totals, k, with_totals = [], [], shape.k, shape.with_totals
    for rows in row_blocks(logits, max(logits.shape[1], k * len(label_ids))):
        tokens = top_tokens(rows, k)
        row_probs, log_votes = _accumulate(rows, tokens, lookup(tokens), label_ids, shape)
        probs.append(row_probs)
        if with_totals:
            totals.append(_totals(rows, log_votes, shape.temperature))
    return Result(torch.cat(probs), torch.cat(totals) if with_totals else None)


def _accumulate(
    logits: Tensor, tokens: Tensor, weights: ScaledWeights, label_ids: Tensor, shape: Shape
) -> _Votes:
    """Adds up each row's votes.

    Rows that end as NaN get harmless values first, so that they pass no NaN gradient on.
    """
    wide = widest_float(logits.device)
    row_max = logits.detach().amax(-1, keepdim=True).to(wide)
    usable = row_max.isfinite()
    gaps = logits.gather(1, tokens).to(wide) - row_max
    is_voter = usable & (gaps >= -shape.reach) & (weights.log_peak > -math.inf)
    anyone_votes = is_voter.any(-1, keepdim=True)
    scores = (gaps / shape.temperature + weights.log_peak).where(is_voter, -math.inf)
    shift = scores.detach().amax(-1, keepdim=True).where(anyone_votes, 0.0)
    votes = ((scores - shift).exp()[:, None] @ weights.scaled.to(wide)).squeeze(1)
    total = votes.sum(-1, keepdim=True).where(anyone_votes, 1.0)

    fallback = _without_voters(logits, row_max, label_ids, shape.temperature)
    probs = (votes / total).where(anyone_votes, fallback)
    return _Votes(probs.float(), (shift + total.log()).where(anyone_votes, -math.inf))


def _without_voters(
    logits: Tensor, row_max: Tensor, label_ids: Tensor, temperature: float
) -> Tensor:
    """The constrained softmax, or even probabilities for labels that have no tokens."""
    if label_ids.shape[1] == 0:
        return torch.full_like(row_max, 1 / len(label_ids)).where(row_max < math.inf, torch.nan)
    # A repeated id counts once.
    repeats = (label_ids[:, :, None] == label_ids[:, None, :]).tril(-1).any(-1)
    own = logits[:, label_ids].to(row_max.dtype).masked_fill(repeats, -math.inf).flatten(1)
    own_max = own.detach().amax(-1, keepdim=True)
    has_own = row_max.isfinite() & (own_max > -math.inf)
    shares = ((own - own_max).where(has_own, 0.0) / temperature).softmax(-1)
    return shares.unflatten(1, label_ids.shape).sum(-1).where(has_own, torch.nan)


def _totals(logits: Tensor, log_votes: Tensor, temperature: float) -> Tensor:
    row_max = logits.detach().amax(-1, keepdim=True).float()
    gaps = (logits.float() - row_max).where(row_max.isfinite(), 0.0)
    log_sum = gaps.div_(temperature).logsumexp(-1, keepdim=True)
    totals = torch.cat([(log_votes - log_sum).float(), row_max / temperature + log_sum], -1)
    return totals.where(row_max < math.inf, torch.nan)


def _stable_top(values: Tensor, k: int) -> Tensor:
    # Adding zero turns -0.0 into 0.0, which a radix sort would tell apart.
    return (values + 0.0).argsort(dim=-1, descending=True, stable=True)[:, :k]

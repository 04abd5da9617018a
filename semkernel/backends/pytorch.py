"""The route for any device, and every backend's backward pass.

No shape depends on the data and nothing synchronises, so it can be traced and captured.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from semkernel.backends.table import WeightTable
from semkernel.reference import MAX_GAP

_GROUP = 64
_BLOCK_ELEMENTS = 1 << 22  # bounds each temporary


def refusal(device: torch.device, vocab: int, k: int, n_labels: int) -> str | None:
    return None


def fused(
    logits: Tensor, embeddings: Tensor, label_ids: Tensor, k: int, tau: float, with_totals: bool
) -> tuple[Tensor, Tensor | None]:
    vocab, dim = embeddings.shape
    safe_ids = label_ids.clamp(0, vocab - 1)
    labels = directions(embeddings[safe_ids])
    labels_valid = (safe_ids == label_ids).all() & (labels != 0).any(-1).all()

    def scaled_weights(tokens: Tensor) -> tuple[Tensor, Tensor]:
        blocks = _split(tokens.flatten(), dim + label_ids.numel())
        parts = [cosine_weights(embeddings[ids], ids, labels, safe_ids, tau) for ids in blocks]
        weights = torch.cat(parts).unflatten(0, tokens.shape)
        peak = weights.detach().amax(-1, keepdim=True)
        return peak.squeeze(-1).log(), weights / peak.where(peak > 0, 1.0)

    if k == vocab:  # every row has the same voters
        everyone = scaled_weights(torch.arange(vocab, device=logits.device)[None])
        probs, totals = _vote(logits, lambda _: everyone, safe_ids, k, with_totals)
    else:
        probs, totals = _vote(logits, scaled_weights, safe_ids, k, with_totals)
    return probs.where(labels_valid, torch.nan), totals


def prepared(
    logits: Tensor, table: WeightTable, label_ids: Tensor, k: int, with_totals: bool
) -> tuple[Tensor, Tensor | None]:
    def scaled_weights(tokens: Tensor) -> tuple[Tensor, Tensor]:
        return table.log_peak[tokens], table.scaled_rows(tokens, len(label_ids))

    return _vote(logits, scaled_weights, label_ids, k, with_totals)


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


def directions(rows: Tensor) -> Tensor:
    """Unit vectors; zero rows stay zero. Float64 is out of reach of TF32 and of autocast."""
    rows = rows.to(widest_float(rows.device))
    norms = rows.norm(dim=-1, keepdim=True)
    return rows / norms.where(norms > 0, torch.inf)


def cosine_weights(
    rows: Tensor, tokens: Tensor, label_directions: Tensor, label_ids: Tensor, tau: float
) -> Tensor:
    """w(v, l) as `[N, L]`, for N `tokens` whose embeddings are `rows`."""
    cosines = directions(rows) @ label_directions.flatten(0, 1).T
    cosines = cosines.masked_fill(tokens[:, None] == label_ids.flatten(), 1.0)
    return (cosines.unflatten(1, label_ids.shape).amax(-1) - tau).relu()


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def _vote(
    logits: Tensor,
    scaled_weights: Callable[[Tensor], tuple[Tensor, Tensor]],
    label_ids: Tensor,
    k: int,
    with_totals: bool,
) -> tuple[Tensor, Tensor | None]:
    """`scaled_weights` gives the log of each token's largest weight, and its weights over that."""
    probs, totals = [], []
    for rows in _split(logits, max(logits.shape[1], k * len(label_ids))):
        tokens = top_tokens(rows, k)
        row_probs, log_votes = _tally(rows, tokens, *scaled_weights(tokens), label_ids)
        probs.append(row_probs)
        if with_totals:
            totals.append(_totals(rows, log_votes))
    return torch.cat(probs), torch.cat(totals) if with_totals else None


def _tally(
    logits: Tensor, tokens: Tensor, log_peak: Tensor, scaled: Tensor, label_ids: Tensor
) -> tuple[Tensor, Tensor]:
    """Probabilities, and the log of the votes relative to each row's largest logit.

    Rows that end as NaN are given harmless values first, so that they pass no NaN gradient on.
    """
    wide = widest_float(logits.device)
    row_max = logits.detach().amax(-1, keepdim=True).to(wide)
    usable = row_max.isfinite()
    gaps = logits.gather(1, tokens).to(wide) - row_max
    is_voter = usable & (gaps >= -MAX_GAP) & (log_peak > -math.inf)
    anyone_votes = is_voter.any(-1, keepdim=True)
    scores = (gaps + log_peak).where(is_voter, -math.inf)
    shift = scores.detach().amax(-1, keepdim=True).where(anyone_votes, 0.0)
    votes = ((scores - shift).exp()[:, None] @ scaled.to(wide)).squeeze(1)
    total = votes.sum(-1, keepdim=True).where(anyone_votes, 1.0)

    repeats = (label_ids[:, :, None] == label_ids[:, None, :]).tril(-1).any(-1)
    own = logits[:, label_ids].to(wide).masked_fill(repeats, -math.inf).flatten(1)
    has_own = usable & (own.detach().amax(-1, keepdim=True) > -math.inf)
    constrained = own.where(has_own, 0.0).softmax(-1).unflatten(1, label_ids.shape).sum(-1)

    probs = (votes / total).where(anyone_votes, constrained.where(has_own, torch.nan))
    return probs.float(), (shift + total.log()).where(anyone_votes, -math.inf)


def _totals(logits: Tensor, log_votes: Tensor) -> Tensor:
    row_max = logits.detach().amax(-1, keepdim=True).float()
    log_sum = (logits.float() - row_max).where(row_max.isfinite(), 0.0).logsumexp(-1, keepdim=True)
    totals = torch.cat([(log_votes - log_sum).float(), row_max + log_sum], -1)
    return totals.where(row_max < math.inf, torch.nan)


def _stable_top(values: Tensor, k: int) -> Tensor:
    # Adding zero turns -0.0 into 0.0, which a radix sort would tell apart.
    return (values + 0.0).argsort(dim=-1, descending=True, stable=True)[:, :k]


def _split(rows: Tensor, elements_per_row: int) -> tuple[Tensor, ...]:
    if not isinstance(rows.shape[0], int):  # splitting would fix a symbolic batch size
        return (rows,)
    return rows.split(max(1, _BLOCK_ELEMENTS // elements_per_row))

"""The equations in plain PyTorch. Every kernel is tested against this file, run in float64.

    w(v, l)  = max(0, cos(E[v], E[l]) - tau)
    s(l)     = sum of P(v) * w(v, l) over the K most likely tokens v
    P_sem(l) = s(l) / sum of s over the labels

Half-precision inputs are computed, and returned, in float32.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

LabelTokenIds = Tensor | Sequence[int] | Sequence[Sequence[int]] | Sequence[int | Sequence[int]]

# A token further than this below the largest logit is taken as masked, and never votes. exp(-700)
# is about the smallest that float64 holds in full.
MAX_GAP = 700.0


def constrained_softmax(logits: Tensor, label_token_ids: LabelTokenIds) -> Tensor:
    """Keep the labels' own tokens and renormalise: `[..., V]` to `[..., L]`."""
    logits = _widen(logits)
    scores = [logits[..., ids].logsumexp(-1) for ids in _id_lists(label_token_ids)]
    broken = (logits.isnan() | logits.isposinf()).any(-1, keepdim=True)
    return torch.stack(scores, -1).softmax(-1).masked_fill(broken, torch.nan)


def semantic_softmax(
    logits: Tensor,
    output_embeddings: Tensor,
    label_token_ids: LabelTokenIds,
    *,
    k: int | None = 50,
    tau: float = 0.8,
) -> Tensor:
    """Let the `k` most likely tokens vote for the labels they resemble."""
    embeddings = output_embeddings.to(torch.promote_types(logits.dtype, output_embeddings.dtype))
    weights = semantic_weights(embeddings, label_token_ids, tau=tau)
    return weighted_vote(logits, weights, label_token_ids, k=k)


def semantic_weights(
    output_embeddings: Tensor, label_token_ids: LabelTokenIds, *, tau: float = 0.8
) -> Tensor:
    """The `[V, L]` table w(v, l). A label of several tokens takes the nearest of them."""
    embeddings = _widen(output_embeddings)
    norms = embeddings.norm(dim=-1, keepdim=True)
    directions = embeddings / norms.where(norms > 0, torch.inf)
    cosines = []
    for ids in _id_lists(label_token_ids):
        cosine = (directions @ directions[ids].T).amax(-1)
        cosines.append(cosine.index_fill(0, torch.tensor(ids, device=cosine.device), 1.0))
    return (torch.stack(cosines, -1) - torch.tensor(tau, dtype=torch.float32).item()).relu()


def weighted_vote(
    logits: Tensor, weights: Tensor, label_token_ids: LabelTokenIds, *, k: int | None = 50
) -> Tensor:
    """P_sem(l) for a given `[V, L]` table. A row without voters gets the constrained softmax."""
    logits = _widen(logits).to(torch.promote_types(logits.dtype, _widen(weights).dtype))
    top = logits.argsort(dim=-1, descending=True, stable=True)[..., :k]
    in_top = torch.zeros_like(logits, dtype=torch.bool).scatter(-1, top, True)
    in_reach = logits.amax(-1, keepdim=True) - logits <= MAX_GAP
    is_voter = in_top & in_reach & (weights > 0).any(-1)
    anyone_votes = is_voter.any(-1, keepdim=True)

    # The softmax's denominator cancels, so taking it over the voters alone only avoids underflow.
    p = logits.masked_fill(~is_voter, -torch.inf).where(anyone_votes, 0.0).softmax(-1)
    s = p @ weights.to(p.dtype)
    semantic = s / s.sum(-1, keepdim=True).where(anyone_votes, 1.0)
    return semantic.where(anyone_votes, constrained_softmax(logits, label_token_ids))


def _widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _id_lists(label_token_ids: LabelTokenIds) -> list[list[int]]:
    return [torch.as_tensor(ids).unique().tolist() for ids in label_token_ids]

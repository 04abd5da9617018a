"""The equations in plain PyTorch. Every kernel is tested against this file, run in float64.

    w(v, l)  = max(0, cos(E[v], E[l]) - tau)
    s(l)     = sum of P(v) * w(v, l) over the K most likely tokens v
    P_sem(l) = s(l) / sum of s over the labels

P is the softmax of logits / temperature.

Half-precision inputs are computed, and returned, in float32. Arguments are not checked.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

LabelTokenIds = Tensor | Sequence[int] | Sequence[Sequence[int]] | Sequence[int | Sequence[int]]

# A token further than this below the largest of logits / temperature is taken as masked, and never
# votes. exp(-700) is about the smallest that float64 holds in full.
MAX_GAP = 700.0


def constrained_softmax(
    logits: Tensor, label_token_ids: LabelTokenIds, *, temperature: float = 1.0
) -> Tensor:
    """Keep the labels' own tokens and renormalise.

    Args:
        logits: `[..., V]`.
        label_token_ids: an id, or a list of ids, for each of the L labels.
        temperature: what the logits are divided by.

    Returns:
        Probabilities `[..., L]`; NaN for a row that holds NaN or `+inf`.

    Examples:
        >>> import torch, semkernel as sk
        >>> logits = torch.tensor([0.1, 0.4, 0.5]).log()
        >>> sk.reference.constrained_softmax(logits, [0, 1])
        tensor([0.2000, 0.8000])
    """
    logits, id_lists = _widen(logits), _id_lists(label_token_ids)
    own = _tempered(logits[..., [token for ids in id_lists for token in ids]], temperature)
    scores = [each.contiguous().logsumexp(-1) for each in own.split(list(map(len, id_lists)), -1)]
    return torch.stack(scores, -1).softmax(-1).masked_fill(_is_broken(logits), torch.nan)


def semantic_softmax(
    logits: Tensor,
    output_embeddings: Tensor,
    label_token_ids: LabelTokenIds,
    *,
    k: int | None = 50,
    tau: float = 0.8,
    temperature: float = 1.0,
) -> Tensor:
    """Let the `k` most likely tokens vote for the labels they resemble.

    Args:
        logits: `[..., V]`, in any float type.
        output_embeddings: `[V, d]`.
        label_token_ids: an id, or a list of ids, for each of the L labels.
        k: how many tokens may vote; `None` for the whole vocabulary.
        tau: the cosine that a token must exceed to vote for a label.
        temperature: the votes are softmax(logits / temperature).

    Returns:
        Probabilities `[..., L]`.

    Examples:
        >>> import torch, semkernel as sk
        >>> embeddings = torch.tensor([[1, 0], [0, 1], [0.96, 0.28]])  # joy, anger, thrilled
        >>> logits = torch.tensor([0.1, 0.4, 0.5]).log()
        >>> sk.reference.semantic_softmax(logits, embeddings, [0, 1])
        tensor([0.5556, 0.4444])
    """
    embeddings = output_embeddings.to(torch.promote_types(logits.dtype, output_embeddings.dtype))
    weights = semantic_weights(embeddings, label_token_ids, tau=tau)
    return weighted_vote(logits, weights, label_token_ids, k=k, temperature=temperature)


def semantic_weights(
    output_embeddings: Tensor, label_token_ids: LabelTokenIds, *, tau: float = 0.8
) -> Tensor:
    """The table w(v, l). A label of several tokens takes the nearest of them.

    Args:
        output_embeddings: `[V, d]`.
        label_token_ids: an id, or a list of ids, for each of the L labels.
        tau: the cosine that a token must exceed to vote for a label.

    Returns:
        Weights `[V, L]`.

    Examples:
        >>> import torch, semkernel as sk
        >>> embeddings = torch.tensor([[1, 0], [0, 1], [0.96, 0.28]])  # joy, anger, thrilled
        >>> sk.reference.semantic_weights(embeddings, [0, 1])
        tensor([[0.2000, 0.0000],
                [0.0000, 0.2000],
                [0.1600, 0.0000]])
    """
    embeddings = _widen(output_embeddings)
    norms = embeddings.norm(dim=-1, keepdim=True)
    directions = embeddings / norms.where(norms > 0, torch.inf)
    cosines = []
    for ids in _id_lists(label_token_ids):
        cosine = (directions @ directions[ids].T).amax(-1)
        cosines.append(cosine.index_fill(0, torch.tensor(ids, device=cosine.device), 1.0))
    return (torch.stack(cosines, -1) - torch.tensor(tau, dtype=torch.float32).item()).relu()


def weighted_vote(
    logits: Tensor,
    weights: Tensor,
    label_token_ids: LabelTokenIds | None = None,
    *,
    k: int | None = 50,
    temperature: float = 1.0,
) -> Tensor:
    """P_sem(l) for a given table.

    Args:
        logits: `[..., V]`.
        weights: `[V, L]`, non-negative.
        label_token_ids: each label's ids. A row without voters gets their constrained softmax, or
            with `None` even probabilities.
        k: how many tokens may vote; `None` for the whole vocabulary.
        temperature: the votes are softmax(logits / temperature).

    Returns:
        Probabilities `[..., L]`.

    Examples:
        >>> import torch, semkernel as sk
        >>> weights = torch.tensor([[1, 0], [0, 1], [0.5, 0]])
        >>> sk.reference.weighted_vote(torch.zeros(3), weights, [0, 1])
        tensor([0.6000, 0.4000])
    """
    logits = _widen(logits).to(torch.promote_types(logits.dtype, _widen(weights).dtype))
    top = logits.argsort(dim=-1, descending=True, stable=True)[..., :k]
    in_top = torch.zeros_like(logits, dtype=torch.bool).scatter(-1, top, True)
    reach = torch.tensor(MAX_GAP * temperature, dtype=torch.float32).item()
    in_reach = logits.amax(-1, keepdim=True) - logits <= reach
    is_voter = in_top & in_reach & (weights > 0).any(-1)
    anyone_votes = is_voter.any(-1, keepdim=True)

    # The softmax's denominator cancels, so taking it over the voters alone only avoids underflow.
    of_voters = logits.masked_fill(~is_voter, -torch.inf).where(anyone_votes, 0.0)
    p = _tempered(of_voters, temperature).softmax(-1)
    s = p @ weights.to(p.dtype)
    semantic = s / s.sum(-1, keepdim=True).where(anyone_votes, 1.0)
    if label_token_ids is None:
        fallback = torch.full_like(s, 1 / s.shape[-1]).masked_fill(_is_broken(logits), torch.nan)
    else:
        fallback = constrained_softmax(logits, label_token_ids, temperature=temperature)
    return semantic.where(anyone_votes, fallback)


def _tempered(logits: Tensor, temperature: float) -> Tensor:
    """Gives logits / temperature up to a constant, which is chosen so that nothing overflows."""
    if temperature == 1:  # the shift would only add a rounding
        return logits
    return (logits - logits.detach().amax(-1, keepdim=True)) / temperature


def _is_broken(logits: Tensor) -> Tensor:
    return (logits.isnan() | logits.isposinf()).any(-1, keepdim=True)


def _widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _id_lists(label_token_ids: LabelTokenIds) -> list[list[int]]:
    return [torch.as_tensor(ids).unique().tolist() for ids in label_token_ids]

"""The operator, and its fused form."""

import math

from torch import Tensor

from semkernel._utils.tensors import as_rows, with_leading_shape
from semkernel.ops import registration, validation
from semkernel.reference import LabelTokenIds


def semantic_softmax(
    logits: Tensor,
    output_embeddings: Tensor,
    label_token_ids: LabelTokenIds,
    *,
    k: int | None = 50,
    tau: float = 0.8,
    temperature: float = 1.0,
    backend: str = "auto",
) -> Tensor:
    """Let the `k` most likely tokens vote for the labels they resemble, in fused kernels.

    It reads the voters' embeddings at each call, and differentiates both tensors. For a fixed set
    of labels `SemanticSoftmax` is faster.

    Args:
        logits: `[..., V]`, in float32, float16 or bfloat16.
        output_embeddings: `[V, d]`, the weight of the model's output head, on the same device.
        label_token_ids: an id, or a list of ids, for each of the L labels; or an integer tensor
            `[L]` or `[L, T]`, which on the same device saves a conversion at each call.
        k: how many tokens may vote; `None` for the whole vocabulary.
        tau: the cosine that a token must exceed to vote for a label, in `[0, 1)`.
        temperature: the votes are softmax(logits / temperature). From 1e-30 to 1e30; the paper's
            is 1.
        backend: `"auto"`, `"triton"`, `"cuda"`, `"cpu"` or `"torch"`.

    Returns:
        Float32 probabilities `[..., L]`. A row where nobody votes gets the constrained softmax, and
        one that holds NaN or `+inf` gets NaN.

    Raises:
        TypeError: an argument has the wrong type or dtype.
        ValueError: shapes or devices do not match, a value is out of range, a label's embedding is
            zero, or the call is past the limits of the backend named.
        BackendError: the backend named cannot be built or run.

    Examples:
        >>> import torch, semkernel as sk
        >>> embeddings = torch.tensor([[1, 0], [0, 1], [0.96, 0.28]])  # joy, anger, thrilled
        >>> logits = torch.tensor([0.1, 0.4, 0.5]).log()
        >>> sk.semantic_softmax(logits, embeddings, [0, 1])
        tensor([0.5556, 0.4444])
    """
    validation.check_embeddings(output_embeddings)
    validation.check_logits(logits, output_embeddings, "output_embeddings")
    validation.check_backend(backend)
    vocab = output_embeddings.shape[0]
    k, tau = validation.checked_k(k, vocab), validation.checked_tau(tau)
    temperature = validation.checked_temperature(temperature)
    label_ids = validation.checked_label_ids(label_token_ids, vocab, logits.device)
    probs = registration.fused(
        as_rows(logits), output_embeddings, label_ids, k, tau, backend, temperature
    )
    # A bad label makes every result NaN, so it is looked for only then.
    if validation.can_read(probs) and (probs.numel() == 0 or math.isnan(probs.sum().item())):
        validation.check_label_values(label_ids, vocab, output_embeddings)
    return with_leading_shape(probs, logits)

"""The operator, and its fused form."""

from torch import Tensor

from semkernel.ops import registration, validation
from semkernel.reference import LabelTokenIds


def semantic_softmax(
    logits: Tensor,
    output_embeddings: Tensor,
    label_token_ids: LabelTokenIds,
    *,
    k: int | None = 50,
    tau: float = 0.8,
    backend: str = "auto",
) -> Tensor:
    """Let the `k` most likely tokens vote for the labels they resemble.

    Args:
        logits: `[..., V]`, in float32, float16 or bfloat16.
        output_embeddings: `[V, d]`, the weight of the model's output head.
        label_token_ids: an id, or a list of ids, for each of the L labels.
        k: how many tokens may vote; `None` for the whole vocabulary.
        tau: the cosine that a token must exceed to vote for a label.
        backend: `"auto"`, `"triton"`, `"cuda"`, `"cpu"` or `"torch"`.

    Returns:
        Float32 probabilities `[..., L]`. For a fixed set of labels `SemanticSoftmax` is faster.
    """
    validation.check_embeddings(output_embeddings)
    validation.check_logits(logits, output_embeddings, "output_embeddings")
    validation.check_backend(backend)
    vocab = output_embeddings.shape[0]
    k, tau = validation.checked_k(k, vocab), validation.checked_tau(tau)
    label_ids = validation.checked_label_ids(label_token_ids, vocab, logits.device)
    if validation.can_read(output_embeddings):
        validation.check_label_values(label_ids, vocab, output_embeddings)

    return registration.fused(logits, output_embeddings, label_ids, k, tau, backend)

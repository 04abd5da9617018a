"""The output head and the prepared form in one, for the few rows of the head that can matter."""

import math

import torch
from torch import Tensor

from semkernel._utils.tensors import (
    as_rows,
    rounds_float32_products,
    row_blocks,
    widest_float,
    with_leading_shape,
)
from semkernel.ops import validation
from semkernel.ops.module import TableModule
from semkernel.ops.weights import blocks_from_embeddings
from semkernel.reference import LabelTokenIds

_DTYPES = {"token_ids": torch.int64, "weight": torch.float32, "bias": torch.float32}
_BLOCK_ELEMENTS = 1 << 24  # for the logits of a block of positions: 64 MB


class LinearSemanticSoftmax(TableModule):
    """Semantic Softmax with `k=None`, straight from hidden states.

    A token without a weight cannot change the result, so only the other rows of the head are
    multiplied, and no `[..., V]` tensor exists. The higher `tau`, the fewer they are. It holds a
    float32 copy of them, and differentiates `hidden` only: make a new one if the head has changed.

    Args:
        output_embeddings: `[V, d]`, the weight of the model's output head.
        label_token_ids: an id, or a list of ids, for each of the L labels.
        tau, backend: as for `semantic_softmax`.
        temperature: the same. It divides the logits last, after any `softcap`.
        bias: `[V]`, the head's, if it has one.
        logit_scale: what the model multiplies the head's output by, as Cohere's do.
        softcap: logits `z` then become `softcap * tanh(z / softcap)`, as Gemma 2's do.

    Attributes:
        token_ids: `[N]`, the tokens whose rows are kept.

    Raises:
        TypeError: an argument has the wrong type or dtype.
        ValueError: a value is out of range, an embedding is not finite, or a label's is zero.

    Examples:
        >>> import torch, semkernel as sk
        >>> embeddings = torch.tensor([[1, 0], [0, 1], [0.96, 0.28], [-1, 0]])
        >>> layer = sk.LinearSemanticSoftmax(embeddings, [0, 1])
        >>> layer.token_ids  # joy, anger and thrilled; the last token resembles no label
        tensor([0, 1, 2])
        >>> layer(torch.zeros(2))
        tensor([0.6429, 0.3571])
    """

    token_ids: Tensor
    weight: Tensor
    bias: Tensor
    softcap: float | None

    _SAVED_OPTIONS = ("tau", "softcap", "temperature")

    def __init__(
        self,
        output_embeddings: Tensor,
        label_token_ids: LabelTokenIds,
        *,
        tau: float = 0.8,
        temperature: float = 1.0,
        bias: Tensor | None = None,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        backend: str = "auto",
    ) -> None:
        validation.check_embeddings(output_embeddings)
        self._configure(output_embeddings, None, temperature, backend)
        self.k, self.tau = None, validation.checked_tau(tau)
        self.softcap = None if softcap is None else validation.checked_positive("softcap", softcap)
        scale = validation.checked_positive("logit_scale", logit_scale)
        embeddings = output_embeddings.detach()
        bias = _checked_bias(bias, embeddings)
        label_ids = validation.checked_label_ids(
            label_token_ids, len(embeddings), embeddings.device
        )
        validation.check_label_values(label_ids, len(embeddings), embeddings)

        with torch.inference_mode(False):  # or backward could not save the buffers
            blocks = blocks_from_embeddings(embeddings, label_ids, self.tau)
            tokens = torch.cat([block.amax(-1) > 0 for block in blocks]).nonzero()[:, 0]
            rows = embeddings[tokens]
            label_ids = torch.searchsorted(tokens, label_ids)  # own tokens all vote
            self._store(blocks_from_embeddings(rows, label_ids, self.tau), len(tokens), label_ids)
            self.register_buffer("token_ids", tokens)
            self.register_buffer("weight", rows.float().mul_(scale))
            self.register_buffer("bias", bias[tokens].float().mul_(scale))

    def forward(self, hidden: Tensor) -> Tensor:
        """The labels' probabilities. Call the module itself, so that its hooks run.

        Args:
            hidden: `[..., d]`, what the head would be given, in float32, float16 or bfloat16.

        Returns:
            Float32 probabilities `[..., L]`; NaN where `hidden` is not finite.

        Raises:
            TypeError: `hidden` has another dtype.
            ValueError: it has another width or device, or is past the limits of the backend named.
            BackendError: the backend named cannot be built or run.
        """
        weight, bias = self.weight, self.bias
        validation.check_floats("hidden", hidden)
        if hidden.shape[-1:] != weight.shape[1:] or hidden.device != weight.device:
            raise ValueError(
                f"hidden must have shape [..., {weight.shape[1]}] on device {weight.device}, "
                f"got {tuple(hidden.shape)} on {hidden.device}"
            )
        validation.check_typed("weight", weight, torch.float32, hidden.device)
        validation.check_typed("bias", bias, torch.float32, hidden.device)
        if rounds_float32_products(hidden.device.type):
            weight, bias = (each.to(widest_float(hidden.device)) for each in (weight, bias))
        parts = [
            self._run(self._logits(rows, weight, bias), with_totals=False).probs
            for rows in row_blocks(as_rows(hidden), max(weight.shape), _BLOCK_ELEMENTS)
        ]
        return with_leading_shape(parts[0] if len(parts) == 1 else torch.cat(parts), hidden)

    def extra_repr(self) -> str:
        """Gives the sizes and options, for `print`."""
        return (
            f"dim={self.weight.shape[1]}, tokens={len(self.weight)}, labels={len(self.label_ids)}, "
            f"tau={self.tau}, temperature={self.temperature}, softcap={self.softcap}, "
            f"backend={self.backend!r}"
        )

    def _logits(self, rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        logits = torch.nn.functional.linear(rows.to(weight.dtype), weight, bias)
        if self.softcap is not None:
            capped = self.softcap * (logits / self.softcap).tanh()
            # Or an infinite state would pass for a confident one.
            logits = capped.where(rows.isfinite().all(-1, keepdim=True), math.nan)
        return logits.float()

    def _fits(self, saved: dict[str, Tensor]) -> bool:
        device, n_tokens = saved["log_peak"].device, len(saved["log_peak"])
        for name, dtype in _DTYPES.items():
            validation.check_typed(name, saved[name], dtype, device)
        shapes = [saved[name].shape for name in _DTYPES]
        return shapes == [(n_tokens,), (n_tokens, self.weight.shape[1]), (n_tokens,)]


def _checked_bias(bias: Tensor | None, embeddings: Tensor) -> Tensor:
    if bias is None:
        return embeddings.new_zeros(len(embeddings))
    validation.check_floats("bias", bias)
    if bias.shape != embeddings.shape[:1] or bias.device != embeddings.device:
        raise ValueError(
            f"bias must have shape [{len(embeddings)}] on device {embeddings.device}, "
            f"got {tuple(bias.shape)} on {bias.device}"
        )
    if not bias.max() < math.inf:
        raise ValueError("bias holds NaN or +inf")
    return bias.detach()

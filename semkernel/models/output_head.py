"""A model's output head: reading its embeddings however it is stored, and its precision."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from semkernel._utils.tensors import is_out_of_memory, row_blocks
from semkernel.errors import InputError

_ROWS_AT_ONCE = 256
_WIDENED_AT_ONCE = {True: 1 << 19, False: 1 << 25}  # elements: a CPU's cache; few launches on a GPU
_TASKS = ("Classification", "QuestionAnswering", "MultipleChoice", "RewardModel", "Retrieval")
_NOT_GENERATIVE = (*_TASKS, "MaskedLM", "PreTraining")


class Float32Head(torch.nn.Linear):
    """A head of a half type that gives float32 logits. In bfloat16, those near 20 are 0.125 apart.

    The weights are widened a block at a time, so there is no second copy of them.
    """

    def forward(self, input: Tensor) -> Tensor:
        blocks = row_blocks(self.weight, self.in_features, _WIDENED_AT_ONCE[self.weight.is_cpu])
        wide = input.float()
        logits = torch.cat([wide @ block.float().T for block in blocks], -1)
        return logits if self.bias is None else logits + self.bias


def widen_head(model: Any) -> None:
    """Gives a model in a half type a `Float32Head`, on the same weights."""
    head = model.get_output_embeddings()
    if head is not None and is_plain_linear(head) and head.weight.element_size() < 4:
        wide = Float32Head(head.in_features, head.out_features, device="meta")
        wide.weight, wide.bias = head.weight, head.bias
        model.set_output_embeddings(wide)


def last_layer(model: torch.nn.Module, n_classes: int) -> torch.nn.Linear | None:
    """Finds the linear layer that gives a text-classification model's logits."""
    layers = [each for each in model.modules() if isinstance(each, torch.nn.Linear)]
    return next((each for each in reversed(layers) if each.out_features == n_classes), None)


@torch.no_grad()
def output_embeddings(model: Any) -> Tensor:
    """The `[V, d]` matrix that turns hidden states into logits."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    if head is None:
        raise InputError(
            f"{type(model).__name__} has no language-model head; load it with "
            "AutoModelForCausalLM or AutoModelForSeq2SeqLM"
        )
    # A masked language model's checkpoint may have been trained on as a decoder since it loaded.
    saved_as = [each for each in model.config.architectures or () if each.endswith(_TASKS)]
    check_generates([type(model).__name__, *saved_as], "the model")
    weight = head.weight.detach() if is_plain_linear(head) else _measure(head, model)
    return weight.float() if weight.dtype == torch.float64 else weight


def check_generates(architectures: Iterable[str], name: str) -> None:
    """Refuses a checkpoint that was not saved as a model that generates text.

    With tied embeddings it would load without a word, and answer nonsense.
    """
    if found := [each for each in architectures if each.endswith(_NOT_GENERATIVE)]:
        raise InputError(
            f"{name} is not a language model that generates text: it was saved as {found[0]}, "
            "which has no language-model head for the next token"
        )


def input_device(model: Any) -> torch.device:
    """Where a model takes its inputs. An offloaded one fetches them from the CPU."""
    device: torch.device = model.device
    return torch.device("cpu") if device.type == "meta" else device


def is_plain_linear(head: torch.nn.Module) -> bool:
    """Whether a layer's `weight` is its whole matrix: not wrapped, quantised or offloaded."""
    return (
        type(head) in (torch.nn.Linear, Float32Head)
        and type(head.weight) is torch.nn.Parameter
        and head.weight.is_floating_point()
        and head.weight.shape == (head.out_features, head.in_features)
        and not head.weight.is_meta
    )


def _measure(head: Any, model: Any) -> Tensor:
    """Recovers a LoRA, offloaded or quantised head's matrix, by applying it to the identity."""
    weight = getattr(head, "weight", None)
    is_offloaded = isinstance(weight, Tensor) and weight.is_meta
    device = (
        weight.device if isinstance(weight, Tensor) and not is_offloaded else input_device(model)
    )
    try:
        basis = torch.eye(head.in_features, dtype=model.dtype, device=device)
        bias = head(torch.zeros_like(basis[:1]))
        if type(bias) is not Tensor:
            raise InputError("the output head is sharded across devices; gather it first")
        # A head is offloaded because the GPU has no room for it.
        matrix = _empty_matrix(bias, len(basis), "cpu" if is_offloaded else bias.device)
        blocks = zip(basis.split(_ROWS_AT_ONCE), matrix.split(_ROWS_AT_ONCE, 1), strict=True)
        for rows, columns in blocks:
            columns.copy_((head(rows) - bias).T)
        sample = torch.linspace(-1, 1, len(basis), device=device).to(basis.dtype)
        expected = (matrix @ sample.to(matrix)).float()
        error = ((head(sample[None]) - bias)[0].to(expected) - expected).norm() / expected.norm()
    except (AttributeError, RuntimeError, TypeError) as cause:
        if is_out_of_memory(cause):
            raise
        raise InputError(
            f"cannot read the output head, a {type(head).__name__}: {cause}"
        ) from cause
    if not error < 0.05:  # room for a quantised head, which also rounds its input
        raise InputError(
            f"the output head, a {type(head).__name__}, is not a linear map; "
            "if it has dropout, call model.eval()"
        )
    return matrix


def _empty_matrix(logits: Tensor, dim: int, device: torch.device | str) -> Tensor:
    """Allocates `[V, d]`, and on the CPU if that device is full."""
    try:
        return logits.new_empty(logits.shape[1], dim, device=device)
    except torch.OutOfMemoryError:
        return logits.new_empty(logits.shape[1], dim, device="cpu")

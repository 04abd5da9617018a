"""Reading a model's output embeddings, however its head is stored."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from semkernel.errors import InputError

_ROWS_AT_ONCE = 256
_TASKS = ("Classification", "QuestionAnswering", "MultipleChoice", "RewardModel", "Retrieval")
_NOT_GENERATIVE = (*_TASKS, "MaskedLM", "PreTraining")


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
    """With tied embeddings such a checkpoint would load without a word, and answer nonsense."""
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
    return (
        type(head) is torch.nn.Linear
        and type(head.weight) is torch.nn.Parameter
        and head.weight.is_floating_point()
        and head.weight.shape == (head.out_features, head.in_features)
        and not head.weight.is_meta
    )


def _measure(head: Any, model: Any) -> Tensor:
    """Pass the identity through a head that is wrapped by LoRA, offloaded or quantised."""
    try:
        weight = getattr(head, "weight", None)
        on_device = isinstance(weight, Tensor) and not weight.is_meta
        device = head.weight.device if on_device else input_device(model)
        basis = torch.eye(head.in_features, dtype=model.dtype, device=device)
        bias = head(torch.zeros_like(basis[:1]))
        matrix = torch.cat([head(rows) - bias for rows in basis.split(_ROWS_AT_ONCE)])
        sample = torch.linspace(-1, 1, len(basis), device=device).to(basis.dtype)[None]
        expected = (sample.to(matrix) @ matrix).float()
        error = ((head(sample) - bias).float() - expected).norm() / expected.norm()
    except (AttributeError, RuntimeError, TypeError) as cause:
        raise InputError(
            f"cannot read the output head, a {type(head).__name__}: {cause}"
        ) from cause
    if type(matrix) is not Tensor:
        raise InputError("the output head is sharded across devices; gather it first")
    if not error < 0.05:  # room for a quantised head, which also rounds its input
        raise InputError(
            f"the output head, a {type(head).__name__}, is not a linear map; "
            "if it has dropout, call model.eval()"
        )
    return matrix.T.contiguous()

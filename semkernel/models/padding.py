"""Whether a model gives the same logits with masked tokens in its prompt as without them."""

from typing import Any, Literal

import torch
from torch import Tensor

from semkernel.models.architecture import attends_by_mask_alone, virtual_tokens
from semkernel.models.forward import accepts, agree, eagerly, evaluating
from semkernel.models.output_head import input_device

Place = Literal["left", "inside"]
_MASKS = {"left": [0] * 24 + [1] * 8, "inside": [1] * 6 + [0] * 24 + [1] * 2}


def hides_padding(model: Any, place: Place, with_positions: bool) -> bool:
    """Whether padding at `place` leaves the model's logits as they are.

    It is found by trying: BART counts padding among the positions, and a recurrence runs over it.

    `with_positions` says whether the model is told each token's position, as `generate` tells it.
    """
    is_causal = not model.config.is_encoder_decoder
    with_positions = with_positions and is_causal and accepts(model, "position_ids")
    with_positions = with_positions and not virtual_tokens(model)  # PEFT would drop them
    if with_positions and place == "left" and attends_by_mask_alone(model):
        return True

    def last_logits(ids: Tensor, mask: Tensor) -> Tensor:
        inputs = {"input_ids": ids, "attention_mask": mask}
        if with_positions:
            inputs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
        if not is_causal:
            inputs["decoder_input_ids"] = ids[:, -1:]
        return model(**inputs, use_cache=False).logits[0, -1]

    mask = torch.tensor([_MASKS[place]], device=input_device(model))
    ids = mask.cumsum(1) * mask + 10  # any ordinary tokens
    with eagerly(model), evaluating(model):
        padded = last_logits(ids, mask)
        alone = last_logits(ids[mask > 0][None], mask[mask > 0][None])
    return agree(padded, alone, model)

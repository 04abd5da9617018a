"""Noticing a batch, or its padding, that would give another answer than each prompt gives alone."""

from typing import Any

import numpy as np

from semkernel.generation.prompts import Prompts, as_ids
from semkernel.models.architecture import may_mix_regimes, rope_regime
from semkernel.models.padding import Place, hides_padding


class PaddingRules:
    """Refuses the padding that would change a model's answers."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model = model
        self._pad_token_ids = as_ids(tokenizer.pad_token_id) + as_ids(tokenizer.eos_token_id)
        self._verdicts: dict[tuple[Place, bool], bool] = {}

    def is_hidden(self, place: Place, with_positions: bool = True) -> bool:
        """Whether padding at this place leaves the model's logits as they are."""
        key = place, with_positions
        if key not in self._verdicts:
            self._verdicts[key] = hides_padding(self.model, *key)
        return self._verdicts[key]

    def check(self, prompts: Prompts) -> None:
        """Refuses prompts whose padding has changed the logits that `generate` got."""
        self.check_what_no_pass_mends(prompts)
        given = prompts.tensors.get("attention_mask")
        if prompts.values is None or (given is not None and given.all()):
            return
        mask = prompts.mask()
        if prompts.is_causal and not mask[:, -1].all():
            raise ValueError(
                "the prompts are padded on the right, so the model would answer the padding; "
                'tokenise them with padding_side="left"'
            )
        for place, rows in padded_rows(mask).items():
            if rows.any() and not self.is_hidden(place):
                advice = "batch prompts of one length together"
                advice = advice if prompts.is_causal else 'tokenise them with padding_side="right"'
                raise ValueError(
                    f"the prompts are padded {'on the left' if place == 'left' else place}, which "
                    f"changes the answers of {type(self.model).__name__}; {advice}"
                )

    def check_what_no_pass_mends(self, prompts: Prompts) -> None:
        """Refuses padding that even a second pass cannot undo: a decoder's, or one unmasked."""
        decoder_mask = prompts.tensors.get("decoder_attention_mask")
        if decoder_mask is not None and not decoder_mask.all():
            raise ValueError("the decoder's prompts are padded; batch those of one length together")
        if "attention_mask" in prompts.tensors or prompts.ids is None or prompts.ids.dim() != 2:
            return
        pads = self._pad_token_ids + as_ids(prompts.pad_token_id)
        is_pad = np.isin(prompts.ids.cpu().numpy(), pads)
        if prompts.embeds is None:
            is_pad &= prompts.mask()
        for from_an_end in (is_pad, is_pad[:, ::-1]):
            # One in every row is a start or an end token.
            if set(from_an_end.cumprod(1).sum(1)) not in ({0}, {1}):
                raise ValueError("the prompts look padded, but have no attention_mask; pass one")


def mixes_regimes(model: Any, prompts: Prompts | None, step: int) -> bool:
    """Whether, so many tokens on, one row's length changes another's logits."""
    if not (
        prompts and prompts.is_causal and prompts.values is not None and may_mix_regimes(model)
    ):
        return False
    return len({rope_regime(model, int(n) + step) for n in prompts.mask().sum(1)}) > 1


def padded_rows(mask: np.ndarray) -> dict[Place, np.ndarray]:
    """Which rows have masked tokens before their first real one, and which between two."""
    n_runs = (mask[:, 1:] > mask[:, :-1]).sum(1) + mask[:, 0]
    return {"left": ~mask[:, 0], "inside": n_runs > 1}

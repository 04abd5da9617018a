"""A text-classification model in this process, as a source of evidence."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from semkernel.models import output_head
from semkernel.models.batching import Queue
from semkernel.models.forward import accepts, agree, evaluating
from semkernel.models.local import LocalModel
from semkernel.models.packing import Rows
from semkernel.models.prefixes import Prefixes
from semkernel.models.source import Batch, Prefill
from semkernel.scoring.evidence import Evidence

_PADDING_ON_A_CPU = 32  # tokens that cost a small encoder about as much as a further pass
_PADDING_TRIED = 16


class ClassificationModel(LocalModel):
    """Gives a logit for each of its classes, where a language model has one for each token.

    Texts are padded on the right, once that has been shown to change nothing. It does change
    XLNet's and FNet's results, for example, so there only texts of one length share a pass.
    """

    reveals_hidden = False

    def __init__(self, model: Any, batch_size: int | None, is_fixed: bool) -> None:
        super().__init__(model, batch_size, is_fixed)
        self._pad_id = getattr(model.config.get_text_config(), "pad_token_id", None)
        self._may_pad: bool | None = None
        if model.device.type == "cpu":
            self._limits = self._limits._replace(padding=_PADDING_ON_A_CPU)
        if self._pad_id is None:  # transformers then refuses a batch
            self._limits = self._limits._replace(prompts=1)

    def output_embeddings(self) -> Tensor:
        """Gives `[L, d]`, the weights of the last layer."""
        layer = output_head.last_layer(self.model, self.model.config.num_labels)
        if layer and output_head.is_plain_linear(layer):
            return layer.weight.detach()
        return torch.zeros(1, 1, device="cpu")

    def evidence(self, prefill: Prefill) -> Iterator[Batch]:
        if self._may_pad is None and prefill.ids:
            self._may_pad = self._ignores_padding(prefill)
        return super().evidence(prefill)

    def _queue(self, prefill: Prefill) -> Queue:
        return Queue(prefill.ids, range(len(prefill.ids)), packable=0)

    def _run(
        self, prefill: Prefill, groups: list[Rows], known: Prefixes
    ) -> tuple[list[Batch], Prefixes | None]:
        rows, batches = [row for [row] in groups], []
        for _, alike in groupby(rows, lambda row: self._may_pad or len(prefill.ids[row])):
            logits = self._logits(prefill, own := list(alike), len(prefill.ids[own[0]]))
            batches.append(Batch(own, Evidence(logits, torch.full_like(logits, -math.inf))))
        return batches, None

    def _ignores_padding(self, prefill: Prefill) -> bool | None:
        """Tries the shortest text with and without. None if it leaves no room for that."""
        length, row = min((len(ids), row) for row, ids in enumerate(prefill.ids))
        if self._pad_id is None:
            return False
        if length + _PADDING_TRIED > (self.context or math.inf):
            return None
        with evaluating(self.model):
            alone, padded = (self._logits(prefill, [row], length + n) for n in (0, _PADDING_TRIED))
        zero = torch.zeros_like(alone[:, :1])  # or a shift of all logits would not count
        return agree(torch.cat([padded, zero], 1), torch.cat([alone, zero], 1), self.model)

    def _logits(self, prefill: Prefill, rows: Rows, width: int) -> Tensor:
        device = output_head.input_device(self.model)

        def padded(lists: Sequence[Sequence[int]], fill: int | None) -> Tensor:
            return torch.tensor([[*x, *[fill] * (width - len(x))] for x in lists], device=device)

        ids, types = [prefill.ids[row] for row in rows], [prefill.types[row] for row in rows]
        inputs: dict[str, Any] = {"input_ids": padded(ids, self._pad_id)}
        inputs["attention_mask"] = padded([[1] * len(each) for each in ids], 0)
        if types[0]:
            inputs["token_type_ids"] = padded(types, 0)
        if accepts(self.model, "use_cache"):
            inputs["use_cache"] = False
        logits: Tensor = self.model(**inputs).logits.float()
        return logits

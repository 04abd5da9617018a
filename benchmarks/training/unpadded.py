"""BERT's forward pass without the work on padding, which makes the comparison fit on a CPU.

Half of a batch's tokens are padding, and the head reads only each row's first token.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import BertForSequenceClassification
from transformers.modeling_outputs import SequenceClassifierOutput


class UnpaddedBert(BertForSequenceClassification):
    vocabulary: Tensor

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor | None = None, **_: Any
    ) -> SequenceClassifierOutput:
        real = attention_mask.bool()
        row, position = real.nonzero().T
        ids = torch.searchsorted(self.vocabulary, input_ids[real])
        hidden = self.bert.embeddings(ids[None], position_ids=position[None])[0]
        places, first = row * real.shape[1] + position, position == 0
        bias = torch.where(real, 0, -torch.inf)[:, None, None]

        def heads(tokens: Tensor) -> Tensor:
            padded = tokens.new_zeros(real.numel(), tokens.shape[1]).index_copy(0, places, tokens)
            return padded.view(*real.shape, self.config.num_attention_heads, -1).transpose(1, 2)

        for layer in self.bert.encoder.layer:
            attention, is_last = layer.attention.self, layer is self.bert.encoder.layer[-1]
            q, k, v = (heads(f(hidden)) for f in (attention.query, attention.key, attention.value))
            q = (q[:, :, :1] if is_last else q) * q.shape[-1] ** -0.5
            weights = (q @ k.mT + bias.to(q.dtype)).softmax(-1)
            mixed = (attention.dropout(weights) @ v).transpose(1, 2).reshape(-1, hidden.shape[1])
            if is_last:
                hidden = layer.attention.output(mixed, hidden[first])
            else:
                hidden = layer.attention.output(mixed.index_select(0, places), hidden)
            hidden = layer.feed_forward_chunk(hidden)
        logits = self.classifier(self.dropout(self.bert.pooler(hidden[:, None]))).float()
        loss = None if labels is None else cross_entropy(logits, labels)
        return SequenceClassifierOutput(loss=loss, logits=logits)


class _Dropout(torch.nn.Dropout):
    """Four masks from each random word; PyTorch's draws a word for each on a CPU."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        words = torch.empty(-(-x.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        kept = words.view(torch.int16)[: x.numel()] >= round(self.p * 2**16) - 2**15
        return x * kept.view(torch.uint8).view_as(x).to(x.dtype) / (1 - self.p)


def unpad(model: Any, tokens: set[int]) -> None:
    """Convert it in place. It keeps the embeddings of `tokens` alone, and so reads no others."""
    model.__class__, model.vocabulary = UnpaddedBert, torch.tensor(sorted(tokens))
    kept = model.get_input_embeddings().weight.detach()[model.vocabulary]
    model.set_input_embeddings(torch.nn.Embedding.from_pretrained(kept, freeze=False))
    for module in model.modules():
        if type(module) is torch.nn.Dropout:
            module.__class__ = _Dropout

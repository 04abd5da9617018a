"""A sentence encoder, loaded with plain transformers."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from semkernel._utils.hub import file_if_any
from semkernel._utils.iteration import chunks
from semkernel.errors import InputError
from semkernel.models import loading
from semkernel.models.forward import evaluating
from semkernel.scoring.text import TextEncoder, special_tokens_around

_BATCH_SIZE = 32
_MOST_TOKENS = 256  # the usual encoders were trained on no more
_MOST_CHARACTERS = 20 * _MOST_TOKENS


class SentenceEncoder:
    """Turns texts into unit vectors, pooled as sentence-transformers would."""

    def __init__(self, given: Any, device: Any, trust_remote_code: bool) -> None:
        if not isinstance(given, str | os.PathLike):
            raise TypeError(f"encoder must be a name or a folder, got {given!r}")
        self.name = os.fspath(given)
        name = os.path.expanduser(self.name)
        config = loading.load_config(name, trust_remote_code)
        if config.is_encoder_decoder or any(
            kind.endswith(("ForCausalLM", "LMHeadModel")) for kind in config.architectures or ()
        ):
            raise InputError(
                f"the encoder {self.name!r} is a model that generates text; name a sentence "
                "encoder, such as sentence-transformers/all-MiniLM-L6-v2"
            )
        with loading.reporting_failure(f"the encoder {self.name!r}"):
            model = transformers.AutoModel.from_pretrained(
                name, dtype=torch.float32, trust_remote_code=trust_remote_code
            )
            pooling = file_if_any(name, "1_Pooling/config.json")
            settings = json.loads(Path(pooling).read_bytes()) if pooling else {}
        self._model = model.to(loading.checked_device(device)).eval()
        self._takes_first_token = bool(settings.get("pooling_mode_cls_token"))
        self._text = TextEncoder(loading.tokenizer_for(name, None, trust_remote_code))
        self._before, self._after = special_tokens_around(self._text.tokenizer)
        limit = min(_MOST_TOKENS, self._text.tokenizer.model_max_length)
        limit = min(limit, getattr(config, "max_position_embeddings", None) or limit)
        self._room = limit - len(self._before) - len(self._after)

    def embed(self, texts: Sequence[str]) -> Tensor:
        """Gives `[N, d]` on the CPU. Of a long text only the start is read."""
        rows = [self._text.encode(text[:_MOST_CHARACTERS])[: self._room] for text in texts]
        vectors = torch.empty(
            len(rows), self._model.config.hidden_size, dtype=torch.float32, device="cpu"
        )
        for batch in chunks(sorted(range(len(rows)), key=lambda i: len(rows[i])), _BATCH_SIZE):
            vectors[batch] = self._pooled([self._before + rows[i] + self._after for i in batch])
        return torch.nn.functional.normalize(vectors)

    def _pooled(self, rows: list[list[int]]) -> Tensor:
        width, device = max(map(len, rows)), self._model.device
        pad = self._text.tokenizer.pad_token_id or 0
        ids = torch.tensor([row + [pad] * (width - len(row)) for row in rows], device=device)
        mask = torch.tensor([[i < len(row) for i in range(width)] for row in rows], device=device)
        with evaluating(self._model):
            states = self._model(input_ids=ids, attention_mask=mask.long()).last_hidden_state
        return (
            states[:, 0] if self._takes_first_token else (states * mask[..., None]).sum(1)
        ).cpu()

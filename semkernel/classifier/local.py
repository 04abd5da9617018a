"""A transformers model in this process, as a source of evidence."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from semkernel.generation import output_head, runs
from semkernel.generation.evidence import Evidence
from semkernel.generation.spellings import Spellings

_TOKENS_PER_ROW = 256  # a batch of longer prompts gets fewer rows
_DEFAULT_CONTEXT = 2048


class LocalModel:
    def __init__(self, model: Any, batch_size: int | None, private: bool) -> None:
        """`private`: nobody else holds the model, so what it computed once stays true."""
        self.model = model
        self.config = model.config
        self.batch_size = batch_size or (16 if model.device.type == "cpu" else 64)
        self._prefix = runs.PrefixCache() if private else None

    def output_embeddings(self) -> Tensor:
        return output_head.output_embeddings(self.model)

    def evidence(
        self, prompts: Sequence[list[int]], spellings: Spellings, prune: float
    ) -> Iterator[tuple[list[int], Evidence]]:
        """Yields the positions of some prompts and their evidence, until all are done."""
        prefix = self._prefix or runs.PrefixCache()
        # Longest first, so that a batch too large for memory shows at once.
        waiting = sorted(range(len(prompts)), key=lambda row: -len(prompts[row]))
        while waiting:
            size = min(
                self.batch_size, self.batch_size * _TOKENS_PER_ROW // len(prompts[waiting[0]])
            )
            rows = waiting[: max(size, 1)]
            try:
                found = self._run([prompts[row] for row in rows], spellings, prune, prefix)
            except (RuntimeError, MemoryError) as error:
                if len(rows) == 1 or not _is_out_of_memory(error):
                    raise
                self.batch_size = max(1, self.batch_size // 2)
                continue
            del waiting[: len(rows)]
            yield rows, found

    @torch.no_grad()
    def _run(
        self, prompts: list[list[int]], spellings: Spellings, prune: float, prefix: runs.PrefixCache
    ) -> Evidence:
        with runs.without_dropout(self.model):
            run = runs.start_run(self.model, prompts, spellings.longest, prefix)
            return Evidence.gather(spellings, run.logits(), run.extend, prune)


def load_model(name: str, device: Any, dtype: Any, trust_remote_code: bool) -> Any:
    from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

    config = load_config(name, trust_remote_code)
    device = _checked_device(device)
    if dtype is None:  # float16 overflows in many models, and CPUs are slow at both half types
        has_bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
        dtype = torch.bfloat16 if has_bfloat16 else torch.float32
    kind: Any = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    model, report = kind.from_pretrained(
        name, dtype=dtype, trust_remote_code=trust_remote_code, output_loading_info=True
    )
    if (
        report["missing_keys"]
        or (getattr(config, "is_decoder", None) is False
        and _is_masked(config))
    ):
        raise ValueError(f"{name!r} is not a language model that generates text")
    return model.to(device).eval()


def load_config(name: str, trust_remote_code: bool) -> Any:
    from transformers import AutoConfig

    try:
        return AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    except Exception as error:  # the Hub's client raises many types
        cause = str(error).strip().splitlines()[0]
        if "trust_remote_code" in str(error):
            cause = "it runs code of its own; allow that with trust_remote_code, if you trust it"
        elif not os.path.isdir(name):
            cause = f"it is neither a folder nor a model that the Hub would serve ({cause})"
        raise ValueError(f"cannot load the model {name!r}: {cause}") from error


def context_length(config: Any, tokenizer: Any) -> int:
    stated = getattr(config.get_text_config(), "max_position_embeddings", None)
    if stated is None and tokenizer.model_max_length < 10**8:  # else it stands for "unknown"
        stated = tokenizer.model_max_length
    return int(stated or _DEFAULT_CONTEXT)


def _is_masked(config: Any) -> bool:
    return any(name.endswith(("MaskedLM", "PreTraining")) for name in config.architectures or ())


def _checked_device(device: Any) -> torch.device:
    if device is None:
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"cannot use device {device!r}: {error}") from error


def _is_out_of_memory(error: Exception) -> bool:
    signs = ("out of memory", "can't allocate memory")
    return isinstance(error, (torch.OutOfMemoryError, MemoryError)) or any(
        sign in str(error).lower() for sign in signs
    )

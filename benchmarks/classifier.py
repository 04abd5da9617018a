"""Rows a second on GoEmotions, with the 28 labels in the prompt. Contenders take turns."""

import argparse
import importlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import transformers

import semkernel as sk
from benchmarks.machine import markdown_table
from benchmarks.paper.tasks import TASKS
from semkernel._utils.iteration import chunks
from semkernel.models.loading import load_model

BATCH = 16
Contender = Callable[[list[str]], list[str]]


def import_cappr() -> Any:
    """It needs names that NumPy 2 and transformers 5 dropped."""
    vars(np)["VisibleDeprecationWarning"] = np.exceptions.VisibleDeprecationWarning
    cache: Any = transformers.DynamicCache
    cache.from_legacy_cache = staticmethod(lambda layers: cache(layers))
    cache.to_legacy_cache = lambda self: tuple((x.keys, x.values) for x in self.layers)
    return importlib.import_module("cappr.huggingface.classify")


def contenders(name: str, nli_model: str, labels: list[str]) -> dict[str, Contender]:
    # Given a question it asks one prompt, as the others do.
    ours = sk.Classifier(name, labels, answer_start="Label:", batch_size=BATCH)
    cappr = import_cappr()
    model = load_model(name, None, None, False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    longest = max(len(tokenizer.tokenize(" " + label)) for label in labels)
    pipeline = transformers.pipeline("zero-shot-classification", nli_model)

    def generate(texts: list[str], new_tokens: int) -> list[str]:
        answers = []
        for batch in chunks(map(ours.prompt, texts), BATCH):
            inputs = tokenizer(batch, padding=True, return_tensors="pt", add_special_tokens=False)
            out = model.generate(
                **inputs.to(model.device), max_new_tokens=new_tokens, do_sample=False
            )
            answers += tokenizer.batch_decode(
                out[:, inputs.input_ids.shape[1] :], skip_special_tokens=True
            )
        return [next((x for x in labels if a.strip().lower().startswith(x)), "") for a in answers]

    def with_cappr(texts: list[str]) -> list[str]:
        prefix, suffix = ours.prompt("\0").split(" \0")
        with cappr.cache((model, tokenizer), prefix) as cached:
            prompts: Any = [text + suffix for text in texts]
            return cappr.predict(prompts, labels, cached, batch_size=4, show_progress_bar=False)

    return {
        "semkernel": lambda texts: list(ours.predict(texts)),
        f"generate, {longest} new tokens": lambda texts: generate(texts, longest),
        "generate, 1 new token": lambda texts: generate(texts, 1),
        "CAPPr, prefix cached": with_cappr,
        f"zero-shot pipeline, {nli_model}": lambda texts: [
            result["labels"][0] for result in pipeline(texts, labels, batch_size=len(labels))
        ],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--nli-model", default="facebook/bart-large-mnli")
    parser.add_argument("--rows", type=int, default=64, help="in each turn")
    parser.add_argument("--turns", type=int, default=2)
    options = parser.parse_args()

    task = TASKS["goemotions"](options.data)
    entered = contenders(options.model, options.nli_model, task.labels)
    rates: dict[str, list[float]] = {name: [] for name in entered}
    for contender in entered.values():
        contender([example.text for example in task.fit[:2]])
    for examples in list(chunks(task.report, options.rows))[: options.turns]:
        for name, contender in entered.items():
            # These two cost a pass for each label, and gain nothing from more rows.
            rows = examples[:8] if name.startswith(("CAPPr", "zero-shot")) else examples
            start = time.perf_counter()
            contender([example.text for example in rows])
            rates[name].append(len(rows) / (time.perf_counter() - start))
    mean = {name: np.mean(each) for name, each in rates.items()}
    rows = [
        [name, f"{rate:.2f}", f"{mean['semkernel'] / rate:.1f}×"] for name, rate in mean.items()
    ]
    print(markdown_table(["", "Rows a second", "semkernel is"], rows))

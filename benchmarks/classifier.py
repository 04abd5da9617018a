"""Rows a second against other zero-shot classifiers. Contenders take turns."""

import argparse
import importlib
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import transformers

import semkernel as sk
from benchmarks import machine
from benchmarks.paper.peers import ENCODER, nli_pipeline
from benchmarks.paper.tasks import TASKS, Task
from benchmarks.timing import seconds
from semkernel._utils.iteration import chunks
from semkernel.models.loading import load_model

BATCH = 16  # of the others' padded batches
DEFAULT_MODEL = "google/flan-t5-base"
_MOST_OPTIONS = 26  # of the decision pipeline
# These take a pass for each label, or one text at a time, and gain nothing from more rows.
_ROWS_OF_THE_SLOW = {"zero-shot": 2, "CAPPr": 4, "decision": 8}

Contenders = dict[str, Callable[[list[str]], object]]  # ours comes first


def import_cappr() -> Any:
    """It needs names that NumPy 2 and transformers 5 dropped."""
    vars(np)["VisibleDeprecationWarning"] = np.exceptions.VisibleDeprecationWarning
    cache: Any = transformers.DynamicCache
    cache.from_legacy_cache = staticmethod(lambda layers: cache(layers))
    cache.to_legacy_cache = lambda self: tuple((x.keys, x.values) for x in self.layers)
    return importlib.import_module("cappr.huggingface.classify")


def on_one_prompt(name: str, labels: list[str]) -> Contenders:
    """All of these read the same prompt, which lists every label."""
    ours, cappr = sk.Classifier(name, labels, answer_start="Label:"), import_cappr()
    model = load_model(name, None, None, False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    longest = max(len(tokenizer.tokenize(" " + label)) for label in labels)

    def generate(texts: list[str], new_tokens: int) -> None:
        for batch in chunks(map(ours.prompt, texts), BATCH):
            inputs = tokenizer(batch, padding=True, return_tensors="pt", add_special_tokens=False)
            model.generate(**inputs.to(model.device), max_new_tokens=new_tokens, do_sample=False)

    def with_cappr(texts: list[str]) -> None:
        prefix, suffix = ours.prompt("\0").split(" \0")
        with cappr.cache((model, tokenizer), prefix) as cached:
            prompts: Any = [text + suffix for text in texts]
            cappr.predict(prompts, labels, cached, batch_size=4, show_progress_bar=False)

    return {
        "semkernel, one prompt": ours.classify,
        f"generate, {longest} new tokens": lambda texts: generate(texts, longest),
        "generate, 1 new token": lambda texts: generate(texts, 1),
        "CAPPr, prefix cached": with_cappr,
    }


def with_their_defaults(labels: list[str]) -> Contenders:
    """Ours is the command line's model and encoder."""
    pipeline = nli_pipeline()
    return {
        "semkernel": sk.Classifier(DEFAULT_MODEL, labels, encoder=ENCODER).classify,
        "zero-shot pipeline, batched": lambda x: pipeline(x, labels, batch_size=len(labels)),
        "zero-shot pipeline, as it comes": lambda texts: pipeline(texts, labels),
    }


def on_one_model(name: str, labels: list[str]) -> Contenders:
    """The decision pipeline gets only as many of the labels as it takes."""
    pipeline = transformers.pipeline("decision", name, dtype="float32")
    question = {"type": "choice", "instructions": "What does the user want?"}
    asked = {"q": question | {"criteria": dict.fromkeys(labels[:_MOST_OPTIONS])}}
    return {
        "semkernel": sk.Classifier(name, labels).classify,
        "decision pipeline": lambda texts: [
            pipeline({"state": text, "questions": asked}) for text in texts
        ],
    }


def table(contenders: Contenders, task: Task, n_rows: int, n_turns: int) -> str:
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for contender in contenders.values():
        contender([task.fit[0].text])
    for texts in list(chunks((each.text for each in task.fit[1:]), n_rows))[:n_turns]:
        for name, contender in contenders.items():
            own = texts[: _ROWS_OF_THE_SLOW.get(name.replace(",", "").split()[0])]
            rates[name].append(len(own) / seconds(contender, own))
    ours, *_ = medians = list(map(np.median, rates.values()))
    pairs = zip(rates, medians, strict=True)
    rows = [[name, f"{rate:.2f}", f"{ours / rate:.1f}×"] for name, rate in pairs]
    return machine.markdown_table(["", "Rows a second", "semkernel is"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.classifier", description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rows", type=int, default=48, help="in each turn")
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    warnings.simplefilter("ignore", sk.SemkernelWarning)
    print(machine.describe())
    intents, emotions = (TASKS[name](options.data) for name in ("hwu64", "goemotions"))
    sizes = options.rows, options.turns
    print(table(with_their_defaults(intents.labels), intents, *sizes), flush=True)
    print(table(on_one_model(options.model, intents.labels), intents, *sizes), flush=True)
    print(table(on_one_prompt(options.model, emotions.labels), emotions, *sizes))

"""Rows a second of `Classifier` and `Judge`, against batched `generate` on the same model.

Without `--model` it needs no network: the model has Qwen3-0.6B's sizes and random weights, and its
tokenizer is trained on this repository's texts.
"""

import argparse
import csv
import json
import random
import tempfile
import warnings
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

import semkernel as sk
from benchmarks.timing import in_turns
from semkernel._utils.iteration import chunks

ROOT = Path(__file__).parents[1]
LABELS = ["billing", "delivery", "account", "fraud"]
QUESTIONS = {
    "team": {"type": "choice", "instructions": "Which team should answer?", "criteria": LABELS},
    "urgent": {"type": "noul", "instructions": "Is this urgent?"},
}
_NEW_TOKENS = 4  # enough for a label and its end
_QWEN3 = {"vocab_size": 151_936, "hidden_size": 1024, "intermediate_size": 3072}
_QWEN3 |= {"num_hidden_layers": 28, "num_attention_heads": 16, "num_key_value_heads": 8}
_TINY = {"vocab_size": 8000, "hidden_size": 32, "intermediate_size": 32, "head_dim": 16}
_TINY |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}


def save_random_model(folder: str, sizes: dict[str, int]) -> None:
    bpe = tokenizers.ByteLevelBPETokenizer()
    files = [*ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.csv")]
    bpe.train(list(map(str, files)), 8000, 1, show_progress=False, special_tokens=["</s>"])
    inner = tokenizers.Tokenizer.from_str(bpe.to_str())
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>")
    tokenizer.save_pretrained(folder)
    config = transformers.Qwen3Config(**sizes, tie_word_embeddings=True, eos_token_id=0)
    with torch.device(torch.accelerator.current_accelerator(check_available=True) or "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)


def rows_a_second(name: str, n_rows: int, n_turns: int) -> dict[str, float]:
    classifier, judge = sk.Classifier(name, LABELS), sk.Judge(name)
    listed = sk.Classifier(name, LABELS, method="constrained")
    source = classifier.engine.source
    # Loaded as its users would, without our float32 head.
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=source.model.dtype)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    model, tokenizer.pad_token = model.to(source.model.device), tokenizer.eos_token
    options: dict[str, Any] = {"max_new_tokens": _NEW_TOKENS, "do_sample": False}

    def generate(texts: list[str]) -> None:
        for batch in chunks(map(listed.prompt, texts), source.batch_size):
            inputs = tokenizer(batch, padding=True, add_special_tokens=False, return_tensors="pt")
            model.generate(
                **inputs.to(model.device), pad_token_id=tokenizer.pad_token_id, **options
            )

    with (ROOT / "examples/labelled.csv").open(encoding="utf-8") as file:
        sentences, rng = [row["text"] for row in csv.DictReader(file)], random.Random(0)
    texts = [" ".join(rng.sample(sentences, 3)) for _ in range(n_rows * (n_turns + 1))]
    contenders = {
        "generate": generate,
        "Classifier": classifier.classify,
        "Classifier, one prompt": listed.classify,
        "Judge, two questions": lambda texts: judge.classify(texts, QUESTIONS),
    }
    times = in_turns(contenders, chunks(texts, n_rows))
    return {name: round(n_rows / seconds, 1) for name, seconds in times.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.throughput", description=__doc__)
    parser.add_argument("--model", help="a causal model's name or folder")
    parser.add_argument("--tiny", action="store_true", help="a tiny random model, to try this out")
    parser.add_argument("--rows", type=int, default=512, help="in each turn")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--output", type=Path, help="a JSON file")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "the model put only")
    with tempfile.TemporaryDirectory() as folder:
        if not options.model:
            save_random_model(folder, _TINY if options.tiny else _QWEN3)
        rates = rows_a_second(options.model or folder, options.rows, options.turns)
    for name, rate in rates.items():
        print(f"{name}: {rate} rows a second, {rate / rates['generate']:.1f}× generate")
    if options.output:
        options.output.write_text(json.dumps(rates))

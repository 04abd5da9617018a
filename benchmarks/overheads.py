"""What the processor adds to a step of `generate`, and the memory that preparing takes."""

import statistics
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LogitsProcessor

import semkernel as sk
from benchmarks.memory import peak_extra_bytes

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LABELS = ["joy", "anger", "fear", "sadness", "surprise", "disgust"]


class Stopwatch(LogitsProcessor):
    """Times the processor where it really runs, with caches that the model has just emptied."""

    def __init__(self, processor: sk.SemanticLogitsProcessor) -> None:
        self.processor = processor
        self.spans: list[tuple[float, float]] = []

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        start = time.perf_counter()
        scores = self.processor(input_ids, scores)
        self.spans.append((start, time.perf_counter()))
        return scores


def processor_times(method: Any, rounds: int = 40) -> dict[str, float]:
    """Median seconds. The processor votes in the first step, and stops in the second."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    processor = sk.SemanticLogitsProcessor.from_model(model, tokenizer, LABELS, method=method)
    prompt = f"Emotions: {', '.join(LABELS)}.\nText: We won the cup!\nEmotion:"
    inputs, samples = tokenizer(prompt, return_tensors="pt"), []
    for _ in range(rounds):
        watch, start = Stopwatch(processor), time.perf_counter()
        model.generate(**inputs, logits_processor=[watch], max_new_tokens=2)
        (a, b), (c, d) = watch.spans
        samples.append({"vote": b - a, "first step": b - start, "stop": d - c, "later step": d - b})
    return {name: statistics.median(each[name] for each in samples) for name in samples[0]}


def preparation_bytes(vocab: int = 262_144, dim: int = 2048, n_labels: int = 1000) -> int | None:
    """Tokens come in clusters of 64, so each label has that many neighbours at tau 0.8."""
    embeddings = torch.randn(vocab // 64, 64, dim).mul_(0.3).add_(torch.randn(vocab // 64, 1, dim))
    ids = list(range(0, 64 * n_labels, 64))
    return peak_extra_bytes(lambda: sk.SemanticSoftmax(embeddings.flatten(0, 1), ids, tau=0.8))


if __name__ == "__main__":
    for method in ("auto", "semantic"):
        times = processor_times(method)
        for own, step in (("vote", "first step"), ("vote", "later step"), ("stop", "later step")):
            share = f"{times[own] / times[step]:.2%} of a {step} ({1e3 * times[step]:.0f} ms)"
            print(f"{method}: {own} takes {1e6 * times[own]:.0f} µs, {share}")
    if (extra := preparation_bytes()) is None:
        print("peak memory cannot be measured on this system")
    else:
        print(f"preparing 1,000 labels takes {extra / 1e6:.0f} MB")

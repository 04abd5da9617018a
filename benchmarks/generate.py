"""What the processors cost inside `model.generate`.

Every step is timed where it really runs, after a forward pass. At Qwen3's vocabulary the model is a
tiny random one, whose head is tilted so that the logits fall off as a real model's do.
"""

import argparse
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import xgrammar
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3Config, logging
from xgrammar.contrib.hf import LogitsProcessor as GrammarProcessor

import semkernel as sk
from benchmarks import machine
from benchmarks.memory import keep_freed_pages, peak_extra_bytes

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 151_936
EMOTIONS = ["joy", "anger", "fear", "sadness", "surprise", "disgust"]
TOPICS = ["card arrival", "card linking", "card lost", "cash limit", "cash fee", "top up failed"]
PROMPT = f"Emotions: {', '.join(EMOTIONS)}.\nText: We won the cup!\nEmotion:"

Processor = Callable[[Any, Any], Any]


class Stopwatch:
    """Runs a processor and records each step's seconds. Unless `steers`, it drops the result."""

    def __init__(self, processor: Processor, steers: bool = True) -> None:
        self.processor, self.steers = processor, steers
        self.starts: list[float] = []
        self.seconds: list[float] = []

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        self.starts.append(time.perf_counter())
        steered = self.processor(input_ids, scores)
        self.seconds.append(time.perf_counter() - self.starts[-1])
        return steered if self.steers else scores


def wide_model(tokenizer: Any) -> Any:
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 8, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    config = Qwen3Config(vocab_size=VOCAB, eos_token_id=tokenizer.eos_token_id, **sizes, **heads)
    model = AutoModelForCausalLM.from_config(config).eval()
    model.lm_head.weight.data *= 40
    model.lm_head.weight.data[: len(tokenizer.all_special_ids)] = 0  # so that it never stops
    return model


def run(model: Any, batch: int, processors: list[Any], steps: int, **options: Any) -> Any:
    ids = torch.randint(100, 40_000, (batch, 16), generator=torch.Generator().manual_seed(0))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "pad_token_id": 0}
    return model.generate(**inputs, logits_processor=processors, max_new_tokens=steps, **options)


def late_over_early(model: Any, tokenizer: Any, steps: int) -> None:
    """The two ends of a call lie minutes apart, so a second processor keeps seeing step 10."""
    for budget in (None, steps):
        options = {"after": "Label:", "budget": budget}
        late, early = (
            sk.SemanticLogitsProcessor.from_model(model, tokenizer, EMOTIONS, **options)
            for _ in range(2)
        )
        watches = {"late": Stopwatch(late, steers=False), "early": Stopwatch(early, steers=False)}
        seconds = defaultdict(list)

        def in_turns(ids: Any, scores: Any, watches: Any = watches, seconds: Any = seconds) -> Any:
            step = ids.shape[1] - 16
            seen = {"late": ids, "early": ids[:, : 16 + step % 20].contiguous()}
            for name in sorted(watches, reverse=step % 2):
                watches[name](seen[name], scores)
                if step >= steps - 200 and step % 20:
                    seconds[name, step % 2].append(watches[name].seconds[-1])
            return scores

        run(model, 64, [in_turns], steps)
        # Whichever goes first finds the caches cold.
        cold = {"late": seconds["late", 1], "early": seconds["early", 0]}
        at_end, at_start = map(statistics.median, cold.values())
        print(
            f"budget={budget}: a step takes {1e6 * at_end:.0f} µs near {steps} tokens and "
            f"{1e6 * at_start:.0f} µs near 10, a ratio of {at_end / at_start:.2f}"
        )


def voting_step(model: Any, tokenizer: Any, batch: int, rounds: int) -> None:
    processor = sk.SemanticLogitsProcessor.from_model(model, tokenizer, EMOTIONS)
    ids = [tokenizer.encode(" " + label) for label in EMOTIONS]
    prepared = sk.SemanticSoftmax(model.lm_head.weight, ids)

    def floor(_: Any, scores: Any) -> Any:
        prepared.vote(scores)
        return torch.full_like(scores, -math.inf)

    ours, least = Stopwatch(processor), Stopwatch(floor)
    for watch in [ours, least] * 10 * rounds:  # these calls are short
        run(model, batch, [watch], 1)
    took, needed = (statistics.median(watch.seconds) for watch in (ours, least))
    print(
        f"batch {batch}: the voting step takes {1e3 * took:.2f} ms, "
        f"{took / needed:.2f} times `vote` and filling the scores"
    )


def against_xgrammar(model: Any, tokenizer: Any, batch: int, rounds: int) -> None:
    """On the steps after the first. Its grammar has one spelling of each label."""
    processor = sk.SemanticLogitsProcessor.from_model(model, tokenizer, TOPICS)
    info = xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=VOCAB)
    rule = "root ::= " + " | ".join(f'" {label}"' for label in TOPICS)
    grammar = xgrammar.GrammarCompiler(info).compile_grammar(rule)
    seconds = defaultdict(list)
    for _ in range(rounds):
        for name, each in ("ours", processor), ("xgrammar", GrammarProcessor(grammar)):
            run(model, batch, [watch := Stopwatch(each)], 3)
            seconds[name] += watch.seconds[1:]
    ours, theirs = map(statistics.median, seconds.values())
    print(
        f"batch {batch}: a steering step takes {1e3 * ours:.2f} ms, and xgrammar's "
        f"{1e3 * theirs:.2f} ms, {theirs / ours:.1f} times as long"
    )


def extra_memory(model: Any, tokenizer: Any, steps: int) -> None:
    """Both at once, with their results read. The rows reason until the budget is spent."""
    options = {"after": "Label:", "budget": steps}
    processor = sk.SemanticLogitsProcessor.from_model(model, tokenizer, EMOTIONS, **options)
    monitor = sk.SemanticMonitor.from_model(model, tokenizer, EMOTIONS)

    def with_both() -> None:
        run(model, 64, [processor, monitor], processor.max_new_tokens)
        monitor.trace()

    plain = peak_extra_bytes(lambda: run(model, 64, [], processor.max_new_tokens))
    if (both := peak_extra_bytes(with_both)) is not None and plain is not None:
        print(f"64 rows and {steps} steps: {(both - plain) / 1e6:.0f} MB more at the peak")


def share_of_a_step(rounds: int) -> None:
    """Each kind of step's median, over the median decoding step of the same calls."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    arguments, reasons = (model, tokenizer), {"after": "Label:", "budget": 3}
    fields = {"emotion": EMOTIONS, "stars": [1, 2, 3]}
    contenders = {
        "processor": sk.SemanticLogitsProcessor.from_model(*arguments, EMOTIONS),
        "with a budget": sk.SemanticLogitsProcessor.from_model(*arguments, EMOTIONS, **reasons),
        "fields": sk.SemanticFieldsProcessor.from_model(*arguments, fields),
        "monitor": sk.SemanticMonitor.from_model(*arguments, EMOTIONS),
    }
    inputs = tokenizer(PROMPT, return_tensors="pt")
    for name, processor in contenders.items():
        own, whole = [], []
        for _ in range(rounds):
            watch, steps = Stopwatch(processor), getattr(processor, "max_new_tokens", 6)
            model.generate(**inputs, logits_processor=[watch], max_new_tokens=steps)
            own.append(watch.seconds)
            whole += torch.tensor(watch.starts, dtype=torch.float64).diff().tolist()
        step = statistics.median(whole)
        shares = (statistics.median(each) / step for each in zip(*own, strict=True))
        print(f"{name}, of {1e3 * step:.0f} ms:", *(f"{share:.2%}" for share in shares))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.generate", description=__doc__)
    parts = ["share", "xgrammar", "length", "memory", "voting"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    logging.set_verbosity_error()
    print(machine.describe("cpu"))
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    wide = wide_model(tokenizer), tokenizer
    if "share" in options.parts:
        share_of_a_step(options.rounds)
    for batch in (1, 16, 64) if "xgrammar" in options.parts else ():
        against_xgrammar(*wide, batch, options.rounds)
    if "length" in options.parts:
        late_over_early(*wide, options.steps)
    if "memory" in options.parts:
        extra_memory(*wide, options.steps)
    if "voting" in options.parts:
        keep_freed_pages()  # last, since it cannot be undone
        for batch in 16, 64:
            voting_step(*wide, batch, options.rounds)


if __name__ == "__main__":
    main()

"""What the processors cost inside `model.generate`.

Every step is timed where it really runs, after a forward pass. At Qwen3's vocabulary the model is a
tiny random one, whose head is tilted so that the logits fall off as a real model's do.
"""

import argparse
import json
import math
import statistics
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import xgrammar
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    MaxLengthCriteria,
    Qwen3Config,
    logging,
)
from xgrammar.contrib.hf import LogitsProcessor as GrammarProcessor

import semkernel as sk
from benchmarks import machine
from benchmarks.memory import keep_freed_pages, peak_extra_bytes

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 151_936
EMOTIONS = ["joy", "anger", "fear", "sadness", "surprise", "disgust"]
TOPICS = ["card arrival", "card linking", "card lost", "cash limit", "cash fee", "top up failed"]
PROMPT_TOKENS = 300
DIARY = (
    "It had been a long week at the office, with meetings every morning and trains that ran late. "
    "On Saturday I cleaned the flat, did the shopping, and rang my sister about the holidays. "
)
FEELINGS = ["We won the cup!", "They lied to me again.", "Someone is downstairs.", "My dog died."]
REQUESTS = ["Where is my new card?", "I left my card on a bus.", "Why does cash cost extra?"]
FIELDS = {"topic": TOPICS, "emotion": EMOTIONS, "stars": [1, 2, 3], "urgent": [True, False]}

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
    """Without a pass that looks ahead, whose cost is the model's."""
    processor = sk.SemanticLogitsProcessor.from_model(model, tokenizer, EMOTIONS, prune=0.99)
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
    """On the steps after a label's first token, and on those inside a free string."""
    compiler = xgrammar.GrammarCompiler(
        xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=VOCAB)
    )
    rule = "root ::= " + " | ".join(f'" {label}"' for label in TOPICS)
    schema = {"type": "object", "properties": {"why": {"type": "string"}}, "required": ["why"]}
    cases = {
        "a label": (
            sk.SemanticLogitsProcessor.from_model(model, tokenizer, TOPICS),
            compiler.compile_grammar(rule),
            range(1, 3),
        ),
        "a string": (
            sk.SemanticFieldsProcessor.from_model(model, tokenizer, schema),
            compiler.compile_json_schema(json.dumps(schema), any_whitespace=False),
            range(10, 14),
        ),
    }
    for case, (processor, grammar, steps) in cases.items():
        seconds = defaultdict(list)
        for _ in range(rounds):
            for name, each in ("ours", processor), ("xgrammar", GrammarProcessor(grammar)):
                # Stopped from outside, so that a string does not hurry to end in time.
                stop = [MaxLengthCriteria(16 + steps.stop)]
                run(model, batch, [watch := Stopwatch(each)], 999, stopping_criteria=stop)
                seconds[name] += watch.seconds[steps.start :]
        ours, theirs = map(statistics.median, seconds.values())
        print(
            f"batch {batch}: a step in {case} takes {1e3 * ours:.2f} ms, and xgrammar's "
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


def long_prompt(tokenizer: Any, question: str, text: str, answer_start: str) -> Any:
    """A chat of `PROMPT_TOKENS` tokens, without examples, whose text ends in the given sentence."""
    chat = [{"role": "user", "content": f"{question}\n\nText: @ {text}"}]
    whole = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    before, after = map(tokenizer.encode, (whole + answer_start).split("@"))
    filler = tokenizer.encode(DIARY * 20)[: PROMPT_TOKENS - len(before) - len(after)]
    ids = torch.tensor([before + filler + after])
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def timed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return function(*args, **kwargs), time.perf_counter() - start


def whole_calls(rounds: int) -> None:
    """`generate` and reading its result, in turns with plain `generate` of as many tokens."""
    model, plain = (AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32) for _ in "ab")
    plain.load_state_dict(model.state_dict(), assign=True)  # the same memory, and no hook
    tokenizer, passes = AutoTokenizer.from_pretrained(MODEL), []
    model.model.embed_tokens.register_forward_hook(lambda *_: passes.append(1))
    cases = {
        "2 words": (["positive", "negative"], FEELINGS, "Sentiment:"),
        "3 words": (EMOTIONS[:3], FEELINGS, "Emotion:"),
        "6 words": (EMOTIONS, FEELINGS, "Emotion:"),
        "6 labels of several words": (TOPICS, REQUESTS, "Topic:"),
        "4 fields": (FIELDS, REQUESTS, ""),
    }
    for name, (labels, texts, answer_start) in cases.items():
        if isinstance(labels, dict):
            processor = sk.SemanticFieldsProcessor.from_model(model, tokenizer, labels)
            readers = [processor.field_probs, processor.field_mass]
        else:
            processor = sk.SemanticLogitsProcessor.from_model(model, tokenizer, labels)
            readers = [processor.label_probs]
        options = {"logits_processor": [processor], "max_new_tokens": processor.max_new_tokens}
        ratios, shares, extra = [], [], []
        for turn in range(-1, rounds):  # the first call tries its route
            question = f"Classify the text by its last sentence: {json.dumps(labels)}"
            inputs = long_prompt(tokenizer, question, texts[turn % len(texts)], answer_start)
            passes.clear()
            out, generating = timed(model.generate, **inputs, **options)
            reading = sum(timed(read, out)[1] for read in readers)
            steps = out.shape[1] - PROMPT_TOKENS
            _, least = timed(plain.generate, **inputs, max_new_tokens=steps, eos_token_id=-1)
            ratios.append((generating + reading) / least)
            shares.append(reading / generating)
            extra.append(len(passes) - steps)
        ratio, share = (statistics.median(each[1:]) for each in (ratios, shares))
        print(
            f"{name}: {ratio:.2f} times plain generate, with {statistics.mean(extra[1:]):.1f} "
            f"passes that look ahead; reading takes {share:.2%} of generate"
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.generate", description=__doc__)
    parts = ["whole", "xgrammar", "length", "memory", "voting"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    warnings.filterwarnings("ignore", "the model put only")
    print(machine.describe("cpu"))
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    wide = wide_model(tokenizer), tokenizer
    if "whole" in options.parts:
        whole_calls(options.rounds)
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

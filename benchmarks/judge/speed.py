"""Eight questions against one on a state of 500 tokens."""

import argparse
import itertools
import statistics
from typing import Any

from jevbench.suites import load_suite

from benchmarks import machine
from benchmarks.timing import seconds
from semkernel import Judge

STATE_TOKENS = 500


def ratios(judge: Judge, n_cases: int) -> list[list[str]]:
    """Each question also goes alone, so that "one" is the mean of the very same eight."""
    cases, tokenizer = load_suite().cases, judge.engine.tokenizer
    numbers, times = itertools.count(), {}

    def state() -> str:  # a new one each time, or it would be in the cache
        text = "\n".join(case.state for case in cases[next(numbers) % 200 :][:8])
        return tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)[:STATE_TOKENS])

    def timed(questions: dict[str, Any], are_new: bool) -> float:
        if are_new:
            judge._questions._cache.clear()
        return seconds(judge.ask, state(), questions)

    for case in cases[:: len(cases) // n_cases][:n_cases]:
        nouls = [each for each in case.questions.values() if each["type"] == "noul"]
        others = [each for each in case.questions.values() if each["type"] != "noul"]
        numbered = [
            each | {"instructions": f"{number}. {each['instructions']}"}
            for number, each in zip(range(1, 9), itertools.cycle(nouls))
        ]
        mixed = [*others, *nouls][:8]
        for mix, eight, are_new in (
            ("Nouls, new", numbered, True),
            ("Mixed, new", mixed, True),
            ("Mixed, asked before", mixed, False),
        ):
            one = statistics.mean(timed({0: each}, are_new) for each in eight)
            times.setdefault(mix, []).append((one, timed(dict(enumerate(eight)), are_new)))
    return [
        [mix, f"{one:.2f} s", f"{eight:.2f} s", f"{eight / one:.2f}"]
        for mix, pairs in times.items()
        for one, eight in [map(statistics.mean, zip(*pairs, strict=True))]
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.judge.speed", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--cases", type=int, default=3)
    options = parser.parse_args()
    judge = Judge(options.model)
    judge.ask("A warm-up.", load_suite().cases[0].questions)
    print(machine.describe())
    header = ["Questions", "One", "Eight", "Ratio"]
    print(machine.markdown_table(header, ratios(judge, options.cases)))

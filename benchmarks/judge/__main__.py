"""The judge beside a softmax over letters, on JevBench's cases. It resumes where it stopped."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import machine
from benchmarks.judge import suite
from semkernel.engine.system_one import Answer

DIMENSIONS, TYPES = ["REP", "BAT", "MEA", "LOG", "CHO"], ["noul", "choice", "score"]


def graded(ask: suite.Ask, domains: list[str]) -> dict[str, Any]:
    """By type, `[questions, 2]`: the credit for the top answer, which ties share, and Brier."""
    found: dict[str, list[tuple[float, float]]] = {kind: [] for kind in TYPES}
    for state, question, truth in (each for d in domains for each in suite.with_truth(d)):
        answer = ask(state, question)
        by_key = answer.get("probabilities") or {
            "True": answer["noul"],
            "False": 1 - answer["noul"],
        }
        probs, is_true = np.array([*by_key.values()]), np.array([*by_key]) == str(truth)
        assert is_true.any()
        credit = is_true[probs == probs.max()].mean()
        found[question["type"]].append((credit, ((probs - is_true) ** 2).sum()))
    return {kind: np.array(each) for kind, each in found.items()}


def tables(model: str, domains: list[str], cache: Path) -> str:
    judge, letters = (suite.answered(model, each, domains, cache) for each in ("judge", "letters"))

    def in_part(state: str, question: dict[str, Any]) -> Answer:
        return (judge if question["type"] == "noul" else letters)(state, question)

    methods = {"Judge": judge, "Letters": letters, "Letters, but nouls as the judge": in_part}
    coherent, right = [], []
    for name, ask in (methods | {"Uniform": suite.uniform}).items():
        report, by_type = suite.coherence(ask, domains), graded(ask, domains)
        assert not report.errors
        overall = "{:.1f} ({:.0f}–{:.0f})".format(
            *(100 * x for x in (report.overall, *report.interval))
        )
        coherent.append([name, overall, *(f"{100 * report.dimensions[d]:.1f}" for d in DIMENSIONS)])
        parts = [np.concatenate([*by_type.values()]), *by_type.values()]
        right.append([name, *("{:.1%}, {:.3f}".format(*each.mean(0)) for each in parts)])
    kinds = [f"{kind} ({len(each)})" for kind, each in zip(["All", *TYPES], parts, strict=True)]
    return (
        f"\n## {Path(model).name}\n\n{', '.join(domains)}.\n\n"
        + machine.markdown_table(["Coherence", "Overall", *DIMENSIONS], coherent)
        + "\n"
        + machine.markdown_table(["Accuracy, Brier", *kinds], right)
    )


parser = argparse.ArgumentParser(prog="python -m benchmarks.judge", description=__doc__)
parser.add_argument("--models", nargs="+", default=["HuggingFaceTB/SmolLM2-1.7B-Instruct"])
parser.add_argument("--domains", nargs="+", default=suite.HELD_OUT, help="at least three")
parser.add_argument("--cache", type=Path, default=Path(".benchmarks/judge"))
parser.add_argument("--output", type=Path, default=machine.RESULTS / "judge.md")
options = parser.parse_args()

text = f"""\
# The judge on JevBench

{suite.SUITE}, by Chen Feng, in bfloat16. Coherence is the share of its tests that pass, with a 95%
interval, for rewording (REP), batches (BAT), sums of probabilities (MEA), logic (LOG) and sets of
options (CHO). Each question is answered once for a state, so BAT cannot fail here.
""" + "".join(tables(model, options.domains, options.cache) for model in options.models)
options.output.write_text(text, encoding="utf-8")
print(text)

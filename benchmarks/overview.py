"""The README's table: speed and quality of zero-shot classifiers, on the same rows in one run."""

import argparse
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy.special import softmax

import semkernel as sk
from benchmarks import machine
from benchmarks.classifier import DEFAULT_MODEL
from benchmarks.paper.peers import ENCODER, SHARPNESS, nli_pipeline, sentence_encoder
from benchmarks.paper.tasks import TASKS, Task
from semkernel._utils.arrays import Floats
from semkernel._utils.iteration import chunks

HELD_OUT = ("tweeteval_emotion", "clinc150")  # no setting of ours was chosen on these
ROWS_IN_A_TURN = 50


def contenders(labels: list[str]) -> dict[str, Callable[[list[str]], Floats]]:
    """Each gives probabilities `[N, L]`."""
    pipeline, encoder = nli_pipeline(), sentence_encoder()
    names = encoder.embed(labels).numpy()

    def entailment(texts: list[str]) -> Floats:
        found = pipeline(texts, labels, batch_size=max(16, len(labels)))
        return np.array([[x["scores"][x["labels"].index(y)] for y in labels] for x in found])

    constrained = sk.Classifier(DEFAULT_MODEL, labels, method="constrained", prune=0.01)
    return {
        "constrained softmax": constrained.predict_proba,
        "semkernel": sk.Classifier(DEFAULT_MODEL, labels).predict_proba,
        "semkernel, encoder": sk.Classifier(DEFAULT_MODEL, labels, encoder=ENCODER).predict_proba,
        "zero-shot pipeline, batched": entailment,
        "MiniLM alone": lambda texts: softmax(
            SHARPNESS * encoder.embed(texts).numpy() @ names.T, 1
        ),
    }


def table(task: Task) -> str:
    """Contenders take turns, so that a slow spell of the machine hits them all."""
    built = contenders(task.labels)
    probs: dict[str, list[Floats]] = {name: [] for name in built}
    seconds = dict.fromkeys(built, 0.0)
    for contender in built.values():
        contender([each.text for each in task.fit[:2]])
    for texts in chunks((each.text for each in task.report), ROWS_IN_A_TURN):
        for name, contender in built.items():
            start = time.perf_counter()
            probs[name].append(contender(texts))
            seconds[name] += time.perf_counter() - start
    rows, y = [], task.answers(task.report)
    for name, parts in probs.items():
        found = np.concatenate(parts)
        brier = "{:.2f} ({:.2f} to {:.2f})".format(
            *sk.metrics.bootstrap(sk.metrics.brier, found, y)
        )
        rate = len(y) / seconds[name]
        rows.append([name, f"{sk.metrics.accuracy(found, y):.0%}", brier, f"{rate:.3g}"])
    return machine.markdown_table(["", "Accuracy", "Brier (95%)", "Rows a second"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overview", description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    data = parser.parse_args().data
    warnings.simplefilter("ignore", sk.SemkernelWarning)
    setting = ", ".join(f"{key} {value}" for key, value in machine.describe().items())
    parts = ["# Speed and quality on the same rows\n", f"{DEFAULT_MODEL} in float32; {setting}.\n"]
    for name in HELD_OUT:
        task = TASKS[name](data)
        parts += [f"## {name}: {len(task.labels)} labels, {len(task.report)} rows\n", table(task)]
        print(*parts[-2:], sep="\n", flush=True)
    (machine.RESULTS / "overview.md").write_text("\n".join(parts))

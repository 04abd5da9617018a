"""The tables over all pairs."""

import numpy as np

from benchmarks.machine import markdown_table
from benchmarks.paper.measure import figures
from benchmarks.paper.peers import PIPELINE, SIMILARITY
from benchmarks.paper.tasks import DESIGN
from semkernel._utils.arrays import Floats
from semkernel.evaluation.methods import GRID_K, GRID_TAU, Candidates
from semkernel.metrics import accuracy, brier, ece

Pairs = dict[tuple[str, str], Candidates]  # by model and task
_COLUMNS = {
    "brier": "Brier",
    "nll": "NLL",
    "ece": "ECE",
    "noise_floor": "Floor",
    "accuracy": "Accuracy",
    "macro_f1": "Macro-F1",
}
_SHOWN = "constrained", "auto, no neighbours", "auto", "auto, encoder", SIMILARITY
Figures = dict[tuple[str, str], dict[str, float]]


def tables(pairs: Pairs, fits: Figures, others: Figures, pipeline: dict[str, Floats]) -> str:
    found = {pair: {m: figures(p, s.y) for m, p in s.probs.items()} for pair, s in pairs.items()}
    methods = list(next(iter(found.values())))

    def across(method: str, figure: str) -> np.ndarray:
        return np.array([each[method][figure] for each in found.values()])

    groups = {"Brier against constrained (95%)": pairs}
    for name, is_design in ("Design tasks", True), ("Held-out tasks", False):
        if some := {pair: each for pair, each in pairs.items() if (pair[1] in DESIGN) == is_design}:
            groups[f"{name}, {len(some)} pairs"] = some
    means = [
        [
            method,
            *(f"{across(method, figure).mean():.3f}" for figure in _COLUMNS),
            *(_change_in_brier(some, method) for some in groups.values()),
            f"{(across(method, 'brier') - across('constrained', 'brier')).max():+.3f}",
        ]
        for method in methods
    ]
    by_pair = [
        [
            pair[0],
            pair[1] + "*" * (pair[1] in DESIGN),
            str(len(pairs[pair].y)),
            *("{brier:.3f} / {accuracy:.2f}".format(**each[m]) for m in _SHOWN),
        ]
        for pair, each in found.items()
    ]
    as_published = [
        [
            *pair,
            *(
                f"{each['constrained'][f]:.3f} → {each['semantic'][f]:.3f}"
                for f in ("ece", "brier", "auroc", "macro_f1")
            ),
        ]
        for pair, each in found.items()
    ]
    grid = [[f"K {k}", *(_grid_cell(pairs, k, tau) for tau in GRID_TAU)] for k in GRID_K]
    sections = {
        f"Means over {len(pairs)} pairs": markdown_table(
            ["Method", *_COLUMNS.values(), *groups, "Worst pair"], means
        ),
        "Each pair, with * for a design task: Brier / accuracy": markdown_table(
            ["Model", "Task", "Rows", *_SHOWN], by_pair
        ),
        "Fits of `auto` with the encoder, beside regression on MiniLM: Brier": _with_mean(fits),
        "Texts that fit no label, with `other`": _with_mean(others),
        "Beside the zero-shot pipeline, on its rows: Brier / accuracy": _beside(pairs, pipeline),
        "The paper's table: constrained → semantic, K 50, tau 0.8": markdown_table(
            ["Model", "Task", "ECE", "Brier", "AUROC", "Macro-F1"], as_published
        ),
        "The paper's grid: mean Brier / ECE": markdown_table(
            ["", *(f"tau {t}" for t in GRID_TAU)], grid
        ),
    }
    return "".join(f"\n## {title}\n\n{table}" for title, table in sections.items() if table)


def _with_mean(found: Figures) -> str:
    if not found:
        return ""
    rows = {pair: list(each.values()) for pair, each in found.items()}
    rows["Mean", ""] = np.mean(list(rows.values()), 0)
    return markdown_table(
        ["Model", "Task", *next(iter(found.values()))],
        [[*pair, *(f"{each:.3f}" for each in row)] for pair, row in rows.items()],
    )


def _beside(pairs: Pairs, pipeline: dict[str, Floats]) -> str:
    ours, rows, found = ("auto", "auto, encoder"), [], []
    for (model, task), scored in pairs.items():
        if not (n := min(len(pipeline.get(task, ())), len(scored.y))):
            continue
        entered = [pipeline[task][:n], *(scored.probs[method][:n] for method in ours)]
        found.append([[f(probs, scored.y[:n]) for f in (brier, accuracy)] for probs in entered])
        rows.append([model, task, str(n)])
    if not rows:
        return ""
    cells = [[f"{b:.3f} / {a:.2f}" for b, a in each] for each in [*found, np.mean(found, 0)]]
    return markdown_table(
        ["Model", "Task", "Rows", PIPELINE, *ours],
        [row + more for row, more in zip([*rows, ["Mean", "", ""]], cells, strict=True)],
    )


def _grid_cell(pairs: Pairs, k: int, tau: float) -> str:
    means = (np.mean([f(s.grid[k, tau], s.y) for s in pairs.values()]) for f in (brier, ece))
    return " / ".join(f"{mean:.3f}" for mean in means)


def _change_in_brier(pairs: Pairs, method: str) -> str:
    """With a paired bootstrap interval. Models share a task's rows, so they share its draws."""
    totals = np.zeros((2, 1001))
    tasks = sorted({task for _, task in pairs})
    for (_, task), scored in pairs.items():
        n, wanted = len(scored.y), np.eye(scored.probs[method].shape[1])[scored.y]
        draws = np.random.default_rng(tasks.index(task)).integers(n, size=(1000, n))
        errors = np.stack(
            [((scored.probs[m] - wanted) ** 2).sum(1) for m in (method, "constrained")]
        )
        totals += errors[:, np.vstack([np.arange(n), draws])].mean(-1)
    change = 100 * (totals[0] / totals[1] - 1)
    low, high = np.quantile(change[1:], [0.025, 0.975])
    return f"{change[0]:+.1f}% ({low:+.1f} to {high:+.1f})"

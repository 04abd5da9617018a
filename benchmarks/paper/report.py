"""The tables over all pairs."""

import numpy as np

from benchmarks.machine import markdown_table
from benchmarks.paper.measure import figures
from benchmarks.paper.peers import PIPELINE, REGRESSION
from semkernel._utils.arrays import Floats
from semkernel.evaluation.methods import GRID_K, GRID_TAU, Candidates
from semkernel.metrics import accuracy, brier, ece

Pairs = dict[tuple[str, str], Candidates]  # by model and task
_COLUMNS = {
    "brier": "Brier",
    "nll": "NLL",
    "ece": "ECE",
    "noise_floor": "Floor",
    "macro_f1": "Macro-F1",
}
_SHOWN = (
    "constrained",
    "auto, one prompt",
    "auto",
    "fit(texts)",
    "fit(texts, class_shares)",
    "fit(texts, answers)",
    REGRESSION,
)


def tables(
    pairs: Pairs, label_mass: dict[tuple[str, str], float], pipeline: dict[str, Floats]
) -> str:
    found = {pair: {m: figures(p, s.y) for m, p in s.probs.items()} for pair, s in pairs.items()}
    methods = list(next(iter(found.values())))

    def across(method: str, figure: str) -> np.ndarray:
        return np.array([each[method][figure] for each in found.values()])

    means = [
        [
            method,
            *(f"{across(method, figure).mean():.3f}" for figure in _COLUMNS),
            f"{(across(method, 'ece') - across(method, 'noise_floor')).mean():.4f}",
            _change_in_brier(pairs, method),
            f"{(across(method, 'brier') - across('constrained', 'brier')).max():+.3f}",
        ]
        for method in methods
    ]
    by_pair = [
        [*pair, f"{label_mass[pair]:.2f}", *(f"{each[m]['brier']:.3f}" for m in _SHOWN)]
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
            [
                "Method",
                *_COLUMNS.values(),
                "ECE over floor",
                "Brier against constrained (95%)",
                "Worst pair",
            ],
            means,
        ),
        "Brier for each pair": markdown_table(["Model", "Task", "Label mass", *_SHOWN], by_pair),
        "Beside the zero-shot pipeline, on its rows: Brier / accuracy": _beside(pairs, pipeline),
        "The paper's table: constrained → semantic, K 50, tau 0.8": markdown_table(
            ["Model", "Task", "ECE", "Brier", "AUROC", "Macro-F1"], as_published
        ),
        "The paper's grid: mean Brier / ECE": markdown_table(
            ["", *(f"tau {t}" for t in GRID_TAU)], grid
        ),
    }
    return "".join(f"\n## {title}\n\n{table}" for title, table in sections.items())


def _beside(pairs: Pairs, pipeline: dict[str, Floats]) -> str:
    ours = "auto", "fit(texts)", "fit(texts, answers)"
    rows, found = [], []
    for (model, task), scored in pairs.items():
        n = len(pipeline[task])
        entered = [pipeline[task], *(scored.probs[method][:n] for method in ours)]
        found.append([[f(probs, scored.y[:n]) for f in (brier, accuracy)] for probs in entered])
        rows.append([model, task, str(n)])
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

"""The report's figures."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from semkernel import metrics
from semkernel._utils.arrays import Floats, Ints
from semkernel.evaluation.comparison import Raters


def reliability(probs: Mapping[str, Floats], y: Ints, bins: int) -> Figure:
    """Draws each method's reliability diagram, above its histogram of confidence."""
    figure = Figure(figsize=(max(2.7 * len(probs), 6), 4.4), layout="constrained")
    panels = figure.subplots(
        2, len(probs), sharex=True, sharey="row", height_ratios=(2, 1), squeeze=False
    )
    for i, (method, each) in enumerate(probs.items()):
        (diagram, histogram), found = panels[:, i], metrics.reliability(each, y, bins=bins)
        diagram.plot([0, 1], [0, 1], color="0.7", linewidth=1)
        diagram.plot(found.confidence, found.accuracy, color=f"C{i}", linewidth=1)
        sizes = 8 + 250 * found.count / len(y)
        diagram.scatter(found.confidence, found.accuracy, sizes, color=f"C{i}", clip_on=False)
        diagram.set(title=method, xlim=(0, 1), ylim=(0, 1))
        counts, _, bars = histogram.hist(
            each.max(1), np.linspace(0, 1, bins + 1), color=f"C{i}", rwidth=0.9
        )
        histogram.bar_label(bars, [f"{n:.0f}" if n else "" for n in counts], fontsize=6)
        histogram.set(xlabel="confidence")
        histogram.margins(y=0.2)
    panels[0, 0].set(ylabel="accuracy")
    panels[1, 0].set(ylabel="rows")
    return figure


def coverage(probs: Mapping[str, Floats], y: Ints) -> Figure:
    """Draws each method's accuracy against the share of rows that are kept."""
    figure = Figure(figsize=(7, 3.2), layout="constrained")
    panel, kept = figure.subplots(), np.arange(1, len(y) + 1)
    start = min(10, len(y) // 2)  # fewer rows show only noise
    for method, each in probs.items():
        right = (each.argmax(1) == y)[np.argsort(-each.max(1), kind="stable")]
        panel.plot((kept / len(y))[start:], (right.cumsum() / kept)[start:], label=method)
    panel.set(xlabel="share of rows kept, most confident first", ylabel="accuracy", xlim=(0, 1))
    figure.legend(loc="outside right upper", frameon=False)
    return figure


def grid(cells: Sequence[Mapping[str, Any]]) -> Figure:
    """Draws the Brier score and ECE over K and tau, as heat maps."""
    ks, taus = (sorted({cell[axis] for cell in cells}) for axis in ("k", "tau"))
    figure = Figure(figsize=(11, 1.2 + 0.4 * len(ks)), layout="constrained")
    for panel, title in zip(figure.subplots(1, 2), ("Brier", "ECE"), strict=True):
        value = {(cell["k"], cell["tau"]): cell[title.lower()] for cell in cells}
        values = np.array([[value[k, tau] for tau in taus] for k in ks])
        top = values.min() + 1.6 * max(np.ptp(values), 0.05)  # pale enough for black figures
        panel.imshow(values, cmap="Oranges", vmax=top, aspect="auto")
        for (row, column), number in np.ndenumerate(values):
            panel.text(column, row, f"{number:.3f}", ha="center", va="center", fontsize=9)
        panel.set_xticks(range(len(taus)), taus)
        panel.set_yticks(range(len(ks)), ks)
        panel.set(title=title, xlabel="tau", ylabel="K")
    return figure


def ambiguous(raters: Raters) -> Figure:
    """Draws histograms for the rows where raters disagree, which should get middling scores."""
    series = {**raters.probs, "raters": raters.shares}
    figure = Figure(figsize=(2.2 * len(series), 2.3), layout="constrained")
    panels = figure.subplots(1, len(series), sharey=True)
    for i, (panel, (name, values)) in enumerate(zip(panels, series.items(), strict=True)):
        colour = "0.4" if name == "raters" else f"C{i}"
        panel.hist(values[raters.ambiguous], np.linspace(0, 1, 11), color=colour, rwidth=0.9)
        panel.set(title=name, xlabel="share" if name == "raters" else "probability")
    panels[0].set(ylabel="rows")
    return figure

"""The report of `evaluate`, as one HTML file that needs nothing else."""

import base64
import io
from typing import Any, NamedTuple

import jinja2
import numpy as np
from matplotlib.figure import Figure

from semkernel.evaluation import plots
from semkernel.evaluation.breakdown import Breakdown
from semkernel.evaluation.comparison import Comparison

_ROWS_SHOWN = 20
_MOST_CLASSES_SHOWN = 100  # in a confusion matrix


class Confusion(NamedTuple):
    """A cell of the confusion matrix."""

    prediction: str
    rows: int
    share: float  # of the answer's rows


def render(comparison: Comparison) -> str:
    probs, y, raters = comparison.probs, comparison.y, comparison.raters
    figures = {
        "reliability": plots.reliability(probs, y, comparison.bins),
        "coverage": plots.coverage(probs, y),
    }
    if comparison.grid:
        figures["grid"] = plots.grid(comparison.grid)
    if raters and raters.ambiguous.any():
        figures["ambiguous"] = plots.ambiguous(raters)
    pages = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True)
    return pages.get_template("report.html").render(
        comparison=comparison,
        images={name: _data_url(figure) for name, figure in figures.items()},
        examples=_ambiguous_rows(comparison),
        in_use=next(method for method in ("saved", "auto", "model", "given") if method in probs),
        matrix_of=_matrix,
    )


def _matrix(breakdown: Breakdown) -> list[tuple[str, list[Confusion]]]:
    counts, labels = breakdown.confusion, breakdown.labels
    support = counts.sum(1)
    mistakes = support + counts.sum(0) - 2 * counts.diagonal()
    shown = np.sort(np.argsort(-mistakes, kind="stable")[:_MOST_CLASSES_SHOWN])
    shares = counts / support.clip(min=1)[:, None]
    return [
        (labels[i], [Confusion(labels[j], counts[i, j], shares[i, j]) for j in shown])
        for i in shown
    ]


def _ambiguous_rows(comparison: Comparison) -> list[list[Any]]:
    if (raters := comparison.raters) is None:
        return []
    return [
        [
            comparison.texts[raters.rows[i]][:300] if comparison.texts else "",
            raters.shares[i],
            *(probs[i] for probs in raters.probs.values()),
        ]
        for i in np.flatnonzero(raters.ambiguous)[:_ROWS_SHOWN]
    ]


def _data_url(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()

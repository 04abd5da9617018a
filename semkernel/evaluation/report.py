"""One HTML file that needs nothing else."""

import base64
import io
from importlib import resources
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure

from semkernel.evaluation import plots
from semkernel.evaluation.comparison import Comparison

_ROWS_SHOWN = 20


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
    source = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    return jinja2.Template(source, autoescape=True).render(
        comparison=comparison,
        images={name: _data_url(figure) for name, figure in figures.items()},
        examples=_ambiguous_rows(comparison),
    )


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

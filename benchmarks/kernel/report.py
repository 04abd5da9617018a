"""Tables and a plot from a results file."""

from pathlib import Path
from typing import Any

from benchmarks.kernel.cases import Case
from benchmarks.machine import markdown_table

_SWEEPS = ("batch", "vocab", "k", "labels")


def tables(results: dict[str, Any]) -> str:
    text = "# Kernel benchmark\n\n"
    text += ", ".join(f"{name}: {value}" for name, value in results["machine"].items()) + "\n"
    for mode in _modes(results):
        cases = _in_mode(results, mode)
        text += f"\n## Time in µs, {mode}\n\n" + _table(cases, lambda c, n: f"{_times(c)[n]:,.1f}")
    cases = _in_mode(results, _modes(results)[0])
    text += f"\n## Logits read in GB/s, {_modes(results)[0]}\n\n"
    text += _table(cases, lambda c, n: f"{c['case']['logits_bytes'] / _times(c)[n] / 1e3:,.1f}")
    text += "\n## Peak extra memory in MB\n\n"
    return text + _table(cases, lambda c, n: f"{(c['extra_bytes'].get(n) or 0) / 1e6:,.1f}")


def plot(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    mode = _modes(results)[0]
    cases = [c for c in _in_mode(results, mode) if c["case"].get("table") != "dense"]
    default = [c for c in cases if (c["case"]["sweep"], c["case"]["batch"]) == ("batch", 256)]
    figure = Figure(figsize=(13, 3.6), layout="constrained")
    panels = figure.subplots(1, len(_SWEEPS))
    for panel, sweep in zip(panels, _SWEEPS, strict=True):
        swept = [c for c in cases if c["case"]["sweep"] == sweep or c in default]
        swept.sort(key=lambda c: c["case"][sweep])
        for colour, name in enumerate(_contenders(cases)):
            points = [(c["case"][sweep], _times(c)[name]) for c in swept if name in _times(c)]
            style = "o-" if name.startswith(("prepared", "fused")) else ".--"
            if points and not name.startswith("vote"):
                panel.loglog(*zip(*points, strict=True), style, c=f"C{colour}", label=name)
        ticks = [case["case"][sweep] for case in swept]
        panel.set_xticks(ticks, [f"{t // 1000}k" if t > 9999 else t for t in ticks])
        panel.set_xticks([], minor=True)
        panel.set(xlabel=sweep)
    panels[0].set(ylabel="µs a call")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    figure.suptitle(f"{results['machine']['hardware']}, {mode}")
    figure.savefig(path, dpi=90)


def _times(case: dict[str, Any]) -> dict[str, float]:
    times = dict(case["us"])
    times["floor"] = min(times.pop("sum"), times.pop("amax"))
    return times


def _modes(results: dict[str, Any]) -> list[str]:
    return list(dict.fromkeys(case["case"]["mode"] for case in results["cases"]))


def _in_mode(results: dict[str, Any], mode: str) -> list[dict[str, Any]]:
    return [case for case in results["cases"] if case["case"]["mode"] == mode]


def _contenders(cases: list[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for case in cases for name in _times(case)))


def _table(cases: list[dict[str, Any]], cell: Any) -> str:
    names = _contenders(cases)
    rows = [
        [Case(**{key: x for key, x in case["case"].items() if hasattr(Case, key)}).name]
        + [cell(case, name) if name in _times(case) else "" for name in names]
        for case in cases
    ]
    return markdown_table(["", *names], rows)

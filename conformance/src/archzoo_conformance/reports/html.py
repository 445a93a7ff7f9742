"""The report as one page, with no script and nothing to fetch."""

import math
from importlib import resources
from typing import NamedTuple

from jinja2 import Environment, StrictUndefined

from archzoo.cli.terminal import plain
from archzoo_conformance.reports import summary
from archzoo_conformance.results import Curve, Report, Result, Subject

_LEFT, _RIGHT, _TOP, _BOTTOM = 44, 430, 10, 150
_FLOOR, _CEILING = 1e-9, 1e3
"""The axis is logarithmic: an exact result lies on its floor, and NaN on its ceiling."""


class _Plot(NamedTuple):
    title: str
    lines: dict[str, list[tuple[float, float]]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def render(report: Report) -> str:
    environment = Environment(
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: plain(str(value)),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    source = (resources.files(__package__) / "page.html").read_text(encoding="utf-8")
    template = environment.from_string(source)
    return template.render(report=report, summary=summary, shown=_shown, plots=_plots)


def _shown(report: Report, subject: Subject) -> list[Result]:
    """Each distinct failure, and a pass in each dtype; all of a checkpoint's few results."""
    if report.kind == "checkpoint":
        return subject.results
    failures = [result for result, _ in summary.distinct_failures(subject)]
    passes = {(r.backend, r.dtype): r for r in reversed(subject.results) if r.by_block}
    return failures or list(passes.values())[::-1]


def _plots(result: Result) -> list[_Plot]:
    plots = []
    if curve := result.by_position:
        names = [str(curve.start + index) for index in range(len(curve.ours))]
        plots.append(_plot("Error of the logits by position", curve, names))
    if (curve := result.by_block) and curve.ours:
        names = ["embed", *map(str, range(len(curve.ours) - 2)), "head"]
        plots.append(_plot("Error by block, each on the reference's input", curve, names))
    return plots


def _plot(title: str, curve: Curve, names: list[str]) -> _Plot:
    series = {"reference": curve.reference or [], "ours": curve.ours}
    logs = {k: [math.log10(min(max(v, _FLOOR), _CEILING)) for v in s] for k, s in series.items()}
    low = math.floor(min(value for values in logs.values() for value in values))
    high = math.floor(max(value for values in logs.values() for value in values)) + 1
    last = max(len(names) - 1, 1)

    def x(index: int) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * index / last, 1)

    def y(log: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (log - low) / (high - low), 1)

    step = math.ceil(last / 8)
    marked = [*range(0, last - step // 2, step), len(names) - 1]
    powers = range(low, high + 1, math.ceil((high - low) / 6))
    return _Plot(
        title,
        {
            key: [(x(i), y(v)) for i, v in enumerate(values)]
            for key, values in logs.items()
            if values
        },
        [(x(index), names[index]) for index in marked],
        [(y(power), f"{'≤' * (10.0**power <= _FLOOR)}1e{power}") for power in powers],
    )

"""A report as a picture: one panel for each workload."""

from pathlib import Path

from matplotlib.figure import Figure

from archzoo.bench.run import Report

_COLOURS = {"archzoo": "#1f6fb2", "transformers": "#a8adb3"}


def plot(report: Report, path: Path) -> None:
    results = [result for result in report.results if result.archzoo is not None]
    figure = Figure(figsize=(7, 0.7 + 0.9 * len(results)), layout="constrained")
    figure.suptitle(f"{report.model}\n{report.device}, {report.dtype}", size=10, parse_math=False)
    for row, result in enumerate(results):
        axes = figure.add_subplot(len(results), 1, row + 1)
        figures = {name: value for name in _COLOURS if (value := getattr(result, name))}
        bars = axes.barh(list(figures), list(figures.values()), color=list(_COLOURS.values()))
        digits = 1 if result.unit == "ms" else 0
        axes.bar_label(bars, [f" {v:,.{digits}f} {result.unit}" for v in figures.values()], size=9)
        notes = [result.workload, *["lower is better"] * (result.unit == "ms")]
        if result.bandwidth_share is not None:
            notes.append(f"{result.bandwidth_share:.0%} of read bandwidth")
        axes.set_title(", ".join(notes), loc="left", size=9)
        axes.set(xticks=[], xlim=(0, 1.25 * max(figures.values())), ylim=(1.5, -0.5))
        axes.tick_params(labelsize=9, length=0)
        axes.set_frame_on(False)
    figure.savefig(path, dpi=150)

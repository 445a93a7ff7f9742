"""The report on a terminal. Names and messages are text, never markup or escapes."""

from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Text

from archzoo.cli.terminal import one_line
from archzoo.testing import some
from archzoo_conformance.reports import summary
from archzoo_conformance.results import Report

_STYLES = {"passed": "green", "failed": "bold red", "skipped": "yellow"}


def progress() -> Progress:
    """On stderr, and only if that is a terminal."""
    console = Console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
    hidden = not console.is_terminal
    # No thread refreshes it, since the process may fork.
    return Progress(*columns, console=console, transient=True, auto_refresh=False, disable=hidden)


def show(report: Report) -> None:
    console = Console(highlight=False)

    def line(text: str, style: str = "", indent: str = "") -> None:
        console.print(Text(indent + one_line(text), style), soft_wrap=True)

    table = _matrix(report) if report.kind == "plugins" else _figures(report)
    unbounded = console.options.update_width(10_000)
    console.width = max(console.width, console.measure(table, options=unbounded).maximum)
    console.print(table)
    console.print()
    for subject in report.subjects:
        if subject.references:
            line(f"{subject.name} against {'; '.join(subject.references)}")
        for heading, names in summary.proven(subject).items():
            line(f"{heading}: {', '.join(names)}", indent="  ")
    for note in summary.notes(report):
        line(note, "dim")
    for reason, what in summary.skips(report).items():
        line(f"skipped {some(what, 3)}: {reason}", _STYLES["skipped"])
    for subject in report.subjects:
        for result, alike in summary.distinct_failures(subject):
            console.print()
            line(f"FAILED {summary.title(subject, result)}{alike}", _STYLES["failed"])
            for heading, text in summary.findings(result):
                line(f"{heading}: {text}", indent="  ")
    status, text = summary.conclusion(report)
    console.print()
    line(text, _STYLES[status])


def _matrix(report: Report) -> Table:
    columns = summary.columns(report)
    table = _table(["architecture", *columns])
    for subject in report.subjects:
        cells = (summary.cell(subject, check) for check in columns)
        table.add_row(Text(one_line(subject.name)), *(Text(t, _STYLES[s]) for s, t in cells))
    return table


def _figures(report: Report) -> Table:
    table = _table(["check", *summary.FIGURES, "verdict"])
    for result in report.subjects[0].results:
        verdict = Text(result.status, _STYLES[result.status])
        table.add_row(result.check, *summary.figures(result), verdict)
    return table


def _table(headings: Iterable[str]) -> Table:
    return Table(*headings, box=box.SIMPLE_HEAD, show_edge=False, padding=0, pad_edge=False)

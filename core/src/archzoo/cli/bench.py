"""`archzoo bench`."""

from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from archzoo.bench import workloads
from archzoo.cli import options
from archzoo.cli.loading import Loading, loads_model
from archzoo.cli.terminal import report, show, show_json, show_table, stdout_kept_clear
from archzoo.errors import ArchzooError

if TYPE_CHECKING:
    from archzoo.bench.run import Report
    from archzoo.distributed.coordinator import Coordinator

_WORKLOADS = (
    "first-token, decode-N, decode-long, context-N, prefill, prefill-N, prefill-long, offline, "
    "short, rollouts, penalties, shared-prefix or mixed. Can be repeated."
)


@loads_model
def bench(
    loading: Loading,
    random_weights: Annotated[
        bool, Option("--random-weights", help="Read only config.json, and draw the weights.")
    ] = False,
    workload: Annotated[list[str] | None, Option(metavar="NAME", help=_WORKLOADS)] = None,
    against: Annotated[
        str | None, Option(metavar="transformers", help="Time transformers as well.")
    ] = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Draw the results, as .png, .svg or .pdf.")
    ] = None,
    json: options.Json = False,
) -> None:
    """Measure speed through the public generate."""
    loads = [workloads.workload(name) for name in workload or ()]
    if against not in (None, "transformers"):
        raise ArchzooError(f"--against takes transformers, not {against!r}")
    if plot is not None:
        _check_plot(plot)
    from archzoo.cli.ranks import on_ranks  # it imports torch

    on_ranks(loading, _bench, random_weights, loads, against is not None, plot, json)


def _bench(
    ranks: "Coordinator",
    loading: Loading,
    random_weights: bool,
    loads: list[workloads.Workload],
    against: bool,
    plot: Path | None,
    json: bool,
) -> None:
    """The first rank's figures count, and it alone times transformers."""
    source = loading.source
    with stdout_kept_clear():
        from archzoo.bench.baseline import transformers_generate
        from archzoo.bench.run import benchmark

        model = loading.load(random_weights=random_weights)
        defaults = workloads.GPU_DEFAULTS if model.device.type == "cuda" else workloads.CPU_DEFAULTS
        baseline = None
        if against and not ranks.rank:
            folder = loading.files().folder
            baseline = partial(
                transformers_generate, folder, model.device, model.dtype, random_weights
            )
        loads = loads or [workloads.workload(name) for name in defaults]
        measured = benchmark(source, model, loads, baseline, lambda name: report(f"timing {name}"))
    if json:
        show_json(asdict(measured))
    else:
        _show(measured)
    if plot is not None and not ranks.rank:
        from archzoo.bench.plot import plot as draw

        try:
            draw(measured, plot)
        except OSError as error:
            raise ArchzooError(f"cannot write to {plot}: {error.strerror}") from None


def _check_plot(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise ArchzooError(
            f"--plot needs a .png, .svg or .pdf file in a folder that exists: {path}"
        )
    if find_spec("matplotlib") is None:
        raise ArchzooError("--plot needs matplotlib; install it with pip")


def _show(measured: "Report") -> None:
    def cell(value: float | None, form: str) -> str:
        return "" if value is None else form.format(value)

    versions = ", ".join(f"{name} {version}" for name, version in measured.versions.items())
    show(f"{measured.model}: {measured.dtype} through {measured.backend} on {measured.device}")
    show(versions + "\n")
    rows = [["workload", "archzoo", "transformers", "speed-up", "step", "of bandwidth", ""]]
    for result in measured.results:
        figure = "{:,.2f} ms" if result.unit == "ms" else "{:,.1f} tok/s"
        rows.append(
            [
                result.workload,
                "skipped" if result.skipped else cell(result.archzoo, figure),
                cell(result.transformers, figure),
                cell(result.speedup, "{:.2f}x"),
                cell(result.step_ms, "{:.3f} ms"),
                cell(result.bandwidth_share, "{:.1%}"),
                result.skipped or "",
            ]
        )
    filled = [column for column in zip(*rows, strict=True) if any(column[1:])]
    show_table(zip(*filled, strict=True))
    peak = cell(measured.peak_bytes and measured.peak_bytes / 1e9, ", peak {:.2f} GB")
    show(f"\nread bandwidth {measured.read_bytes_per_second / 1e9:,.0f} GB/s")
    weights, cache = measured.weight_bytes / 1e9, measured.cache_bytes / 1e9
    show(f"weights {weights:.2f} GB, KV cache {cache:.2f} GB{peak}")

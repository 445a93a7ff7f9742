"""`archzoo bench`."""

from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import archzoo
from archzoo.bench import workloads
from archzoo.cli import options
from archzoo.cli.terminal import report, show, show_json, show_table, stdout_kept_clear
from archzoo.errors import ArchzooError

if TYPE_CHECKING:
    from archzoo.bench.run import Report

_WORKLOADS = "first-token, decode-N, decode-long, prefill, offline or mixed. Can be repeated."


def bench(
    source: options.Source,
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
    revision: options.Revision = None,
    subfolder: options.Subfolder = None,
    plugin: options.Plugin = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    backend: options.Backend = "auto",
    quantize: options.Quantize = None,
    kv_cache_dtype: options.KvCacheDtype = "auto",
    deterministic: options.Deterministic = False,
    max_length: options.MaxLength = None,
    cache_tokens: options.CacheTokens = None,
    max_batch_tokens: options.MaxBatchTokens = None,
) -> None:
    """Measure speed through the public generate."""
    loads = [workloads.workload(name) for name in workload or ()]
    if against not in (None, "transformers"):
        raise ArchzooError(f"--against takes transformers, not {against!r}")
    if plot is not None:
        _check_plot(plot)
    with stdout_kept_clear():
        from archzoo.bench.baseline import transformers_generate
        from archzoo.bench.run import benchmark
        from archzoo.checkpoint.source import Source

        model = archzoo.load(
            source,
            device,
            dtype,
            revision=revision,
            subfolder=subfolder,
            plugin=plugin,
            backend=backend,
            quantize=quantize,
            kv_cache_dtype=kv_cache_dtype,
            deterministic=deterministic,
            max_length=max_length,
            cache_tokens=cache_tokens,
            max_batch_tokens=max_batch_tokens,
            random_weights=random_weights,
        )
        defaults = workloads.GPU_DEFAULTS if model.device.type == "cuda" else workloads.CPU_DEFAULTS
        baseline = None
        if against is not None:
            folder = Source(source, revision=revision, subfolder=subfolder).folder
            baseline = partial(
                transformers_generate, folder, model.device, model.dtype, random_weights
            )
        loads = loads or [workloads.workload(name) for name in defaults]
        measured = benchmark(source, model, loads, baseline, lambda name: report(f"timing {name}"))
    if json:
        show_json(asdict(measured))
    else:
        _show(measured)
    if plot is not None:
        from archzoo.bench.plot import plot as draw

        draw(measured, plot)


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
    show(f"weights {weights:.2f} GB, cache {cache:.2f} GB{peak}")

"""`archzoo explain`."""

from dataclasses import asdict
from typing import TYPE_CHECKING

from rich.filesize import decimal

from archzoo.cli import options
from archzoo.cli.loading import Loading, reads_model
from archzoo.cli.terminal import one_line, show, show_json, show_table, stdout_kept_clear

if TYPE_CHECKING:
    from archzoo.explain.parallel_costs import RankCosts
    from archzoo.explain.report import Explanation


@reads_model("dtype", "max_length", "tensor_parallel", "pipeline_parallel")
def explain(loading: Loading, json: options.Json = False) -> None:
    """Show a model's layers, weight map, kernel schedule and memory.

    It needs only config.json, and no GPU. For a split, it adds what each rank holds and sends.
    """
    from archzoo.explain.report import explain

    with stdout_kept_clear():
        split = loading.tensor_parallel, loading.pipeline_parallel
        found = explain(loading.files(), loading.plugin, loading.dtype, loading.max_length, *split)
    if json:
        show_json(asdict(found))
    else:
        _show(found)


def _show(found: "Explanation") -> None:
    show(one_line(f"{found.class_name}: model_type {found.model_type}, plugin {found.plugin}"))
    show("\nLayers")
    for line in found.layers:
        show(f"  {line}")
    show("\nWeight map")
    show_table(
        [(", ".join(row.ours), "<-", " or ".join(row.stored)) for row in found.weight_map], "  "
    )
    show("\nIgnored config keys")
    show(f"  {one_line(', '.join(found.ignored_keys)) or 'none'}")
    show("\nKernel schedule on a GPU, decoding one token")
    if found.schedule_error is not None:
        show(f"  unknown: {one_line(found.schedule_error)}")
    for stage in found.schedule:
        each = " each" if len(stage.blocks) > 1 else ""
        show(f"  {stage.name}: {_launches(len(stage.launches))}{each}")
        for launch in stage.launches:
            show(f"    {one_line(launch)}")
    if found.launches_per_token is not None:
        show(f"  in all: {_launches(found.launches_per_token)}, then the sampler")
    memory = found.memory
    note = ", before the checkpoint's quantisation" * memory.quantised
    show(f"\nMemory in {memory.dtype}{note}")
    sizes = {
        f"weights ({memory.parameters:,} parameters)": memory.weight_bytes,
        "cache for each token": memory.cache_bytes_per_token,
        "recurrent state for each request": memory.state_bytes_per_request,
        f"cache for {memory.max_length:,} tokens": memory.request_bytes,
    }
    show_table([(what, decimal(size)) for what, size in sizes.items() if size], "  ")
    if found.ranks:
        show(f"\nEach rank in {memory.dtype}{note}, as calculated for one decoded token")
        heading = "ranks", "blocks", "weights", "cache/token", "state", "collectives", "sent"
        show_table([heading, *map(_rank_row, found.ranks)], "  ")


def _rank_row(costs: "RankCosts") -> tuple[str, ...]:
    spans = [f"{n[0]}-{n[-1]}" if len(n) > 1 else str(n[0]) for n in (costs.ranks, costs.blocks)]
    sizes = costs.weight_bytes, costs.cache_bytes_per_token, costs.state_bytes_per_request
    sent = costs.sent_bytes_per_token
    traffic = ("?", "?") if sent is None else (str(costs.collectives_per_token), decimal(sent))
    return *spans, *map(decimal, sizes), *traffic


def _launches(count: int) -> str:
    return f"{count} launch" + "es" * (count != 1)

"""`archzoo explain`."""

from dataclasses import asdict
from typing import TYPE_CHECKING

from rich.filesize import decimal

from archzoo.cli import options
from archzoo.cli.terminal import one_line, show, show_json, show_table, stdout_kept_clear

if TYPE_CHECKING:
    from archzoo.model.explanation import Explanation


def explain(
    source: options.Source,
    json: options.Json = False,
    revision: options.Revision = None,
    subfolder: options.Subfolder = None,
    plugin: options.Plugin = None,
    dtype: options.Dtype = "auto",
    max_length: options.MaxLength = None,
) -> None:
    """Show a model's layers, weight map, kernel schedule and memory.

    It needs only config.json, and no GPU.
    """
    from archzoo.checkpoint.source import Source
    from archzoo.model.explanation import explain

    with stdout_kept_clear():
        files = Source(source, revision=revision, subfolder=subfolder)
        found = explain(files, plugin, dtype, max_length)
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
    show_table(
        [
            (f"weights ({memory.parameters:,} parameters)", decimal(memory.weight_bytes)),
            ("cache for each token", decimal(memory.cache_bytes_per_token)),
            (
                f"cache for {memory.max_length:,} tokens",
                decimal(memory.cache_bytes_per_token * memory.max_length),
            ),
        ],
        "  ",
    )


def _launches(count: int) -> str:
    return f"{count} launch" + "es" * (count != 1)

"""`archzoo list`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

import archzoo
from archzoo.cli import options
from archzoo.cli.terminal import report, show_json, show_table, stdout_kept_clear
from archzoo.errors import BadRequest

if TYPE_CHECKING:
    from archzoo import Architecture

_NAMES = "plugin", "model_type", "class_names", "also_loads"


def list_architectures(
    search: Annotated[
        str | None,
        typer.Argument(
            help="Only those with this in a plugin's, model's, class's or wrapper's name."
        ),
    ] = None,
    json: options.Json = False,
) -> None:
    """List the installed architectures, by plugin."""
    with stdout_kept_clear():
        catalog = archzoo.architectures()
    for name in catalog.failures:
        report(f"warning: {catalog._failure(name)}")
    found, drafts = (
        [entry for entry in map(_entry, sorted(items, key=_order)) if _matches(entry, search)]
        for items in (catalog.values(), catalog.drafts)
    )
    if json:
        failures = {name: f"{type(e).__name__}: {e}" for name, e in catalog.failures.items()}
        show_json({"architectures": found, "drafts": drafts, "failures": failures})
    elif found or drafts:
        rows = [_row(entry, "", search) for entry in found]
        rows += [_row(entry, " (draft)", search) for entry in drafts]
        header = "PLUGIN", "MODEL TYPE", "CLASS", "REFERENCE", "RUN ON", "ALSO LOADS"
        show_table([header, *rows])
    elif search:
        raise BadRequest(f"no installed architecture has {search!r} in a name")
    else:
        report("no architecture is installed; try `pip install ./plugins/llama` in a checkout")


def _order(item: "Architecture") -> tuple[str, str]:
    return item.plugin, item.model_type


def _entry(item: "Architecture") -> dict[str, Any]:
    from archzoo.registry import wrappers

    return {
        "model_type": item.model_type,
        "class_names": item.names,
        "plugin": item.plugin,
        "also_loads": [*item.model_types, *wrappers.around(item.model_type)],
        "reference": item.reference,
        "checked_on": list(item.checked_on),
    }


def _matches(entry: dict[str, Any], search: str | None) -> bool:
    return not search or search.lower() in " ".join(str(entry[key]) for key in _NAMES).lower()


def _row(entry: dict[str, Any], kind: str, search: str | None) -> tuple[str, ...]:
    """A long list of other names is cut, after those that were searched for."""
    others = sorted(entry["also_loads"], key=lambda name: (search or "").lower() not in name)
    more = [f"and {len(others) - 3} more"] * (len(others) > 3)
    return (
        entry["plugin"],
        entry["model_type"] + kind,
        entry["class_names"][0],
        "transformers" if entry["reference"] is None else "in the plugin",
        next(iter(entry["checked_on"]), "-"),
        ", ".join([*others[:3], *more]),
    )

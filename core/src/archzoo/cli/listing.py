"""`archzoo list`."""

import archzoo
from archzoo.cli import options
from archzoo.cli.terminal import report, show_json, show_table, stdout_kept_clear


def list_architectures(json: options.Json = False) -> None:
    """List the installed architectures."""
    with stdout_kept_clear():
        catalog = archzoo.architectures()
    for name in catalog.failures:
        report(f"warning: {catalog._failure(name)}")
    found = sorted(catalog.values(), key=lambda item: (item.plugin, item.model_type))
    drafts = sorted(catalog.drafts, key=lambda item: (item.plugin, item.model_type))
    if json:
        listed = {
            kind: [
                {"model_type": item.model_type, "class_names": item.names, "plugin": item.plugin}
                for item in items
            ]
            for kind, items in (("architectures", found), ("drafts", drafts))
        }
        failures = {name: f"{type(e).__name__}: {e}" for name, e in catalog.failures.items()}
        show_json({**listed, "failures": failures})
    elif found:
        rows = [(item.plugin, item.model_type, ", ".join(item.names)) for item in found]
        rows += [(d.plugin, f"{d.model_type} (draft)", ", ".join(d.names)) for d in drafts]
        show_table([("PLUGIN", "MODEL TYPE", "CLASS NAMES"), *rows])
    else:
        report("no architecture is installed; try `pip install ./plugins/llama` in a checkout")

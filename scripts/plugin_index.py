"""Write the index from which core says which plugin of this repository has an architecture.

python scripts/plugin_index.py
"""

import json
import tomllib
from importlib import import_module
from pathlib import Path

from archzoo import Architecture

ROOT = Path(__file__).resolve().parents[1]
INDEX = ROOT / "core/src/archzoo/registry/plugin_index.json"


def index() -> str:
    """One line for each plugin that has architectures."""
    projects = {
        file.parent.name: tomllib.loads(file.read_text(encoding="utf-8"))["project"]
        for file in sorted(ROOT.glob("plugins/*/pyproject.toml"))
    }

    def needs(plugin: str) -> list[str]:
        names = (name.removeprefix("archzoo-") for name in projects[plugin]["dependencies"])
        return [n for name in names if name in projects for n in (*needs(name), name)]

    lines = []
    for plugin, project in projects.items():
        module = import_module(project["entry-points"]["archzoo"][plugin])
        found: list[Architecture] = getattr(module, "archzoo_architectures", list)()
        entry = {
            "needs": list(dict.fromkeys(needs(plugin))),
            "model_types": sorted({n for a in found for n in (a.model_type, *a.model_types)}),
            "classes": sorted({name for item in found for name in item.names}),
        }
        lines += [f'  "{plugin}": {json.dumps(entry)}'] * bool(found)
    return "{\n" + ",\n".join(lines) + "\n}\n"


if __name__ == "__main__":
    INDEX.write_text(index(), encoding="utf-8")

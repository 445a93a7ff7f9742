"""Write the index from which core knows what each plugin of this repository provides.

python scripts/plugin_index.py
"""

import json
import tomllib
from importlib import import_module
from pathlib import Path

from archzoo import Architecture, ChatFormat
from archzoo.registry.plugin_index import Entry, checksum

ROOT = Path(__file__).resolve().parents[1]
INDEX = ROOT / "core/src/archzoo/registry/plugin_index.json"


def index() -> str:
    """One line for each plugin, with a blank one between so that changes to two of them merge."""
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
        formats: list[ChatFormat] = getattr(module, "archzoo_chat_formats", list)()
        entry = Entry(
            checksum=checksum(module.__name__) or 0,
            eager=hasattr(module, "archzoo_readers") or hasattr(module, "archzoo_drafts"),
            needs=list(dict.fromkeys(needs(plugin))),
            model_types=sorted({n for a in found for n in (a.model_type, *a.model_types)}),
            classes=sorted({name for item in found for name in item.names}),
            markers=[list(item.markers) for item in formats],
        )
        lines.append(f'  "{plugin}": {json.dumps(entry._asdict())}')
    return "{\n" + ",\n\n".join(lines) + "\n}\n"


if __name__ == "__main__":
    INDEX.write_text(index(), encoding="utf-8")

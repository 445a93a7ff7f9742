"""What archzoo's own plugins provide, known without importing them.

scripts/plugin_index.py writes the index.
"""

import json
import zlib
from collections.abc import Mapping
from functools import cache
from importlib import resources
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from archzoo.registry import wrappers


class Entry(NamedTuple):
    checksum: int
    """Of the module that has the hooks."""
    eager: bool
    """It has readers or drafts, which are asked about every checkpoint."""
    needs: list[str]
    """The plugins that it imports."""
    model_types: list[str]
    classes: list[str]
    markers: list[list[str]]
    """Those of each chat format."""

    def may_claim(self, raw: Mapping[str, Any]) -> bool:
        """Whether a config.json may mean one of its architectures."""
        if model_type := raw.get("model_type"):
            return model_type in self.model_types or wrappers.held(raw) in self.model_types
        classes = raw.get("architectures")
        names = map(str, classes if isinstance(classes, list) else ())
        own = {name.lower() for name in self.classes}
        return any(name.removeprefix("FSDP").lower() in own for name in names)

    def may_mark_up(self, template: str) -> bool:
        """Whether one of its chat formats applies to a chat template."""
        return any(all(marker in template for marker in markers) for markers in self.markers)


@cache
def entries() -> dict[str, Entry]:
    index = json.loads((resources.files(__package__) / "plugin_index.json").read_bytes())
    return {name: Entry(**fields) for name, fields in index.items()}


def describing(name: str, module: str) -> Entry | None:
    """An installed plugin's entry, unless it is another version or only has the same name."""
    entry = entries().get(name) if module == f"archzoo_{name}" else None
    return entry if entry is not None and entry.checksum == checksum(module) else None


def checksum(module: str) -> int | None:
    try:
        origin = getattr(find_spec(module), "origin", None)
        return zlib.crc32(Path(origin or "").read_text(encoding="utf-8").encode())
    except (OSError, ValueError):
        return None

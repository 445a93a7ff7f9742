"""The root package has no code: it depends on every package in this checkout."""

import tomllib
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface


class Packages(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        root = Path(self.root).resolve()
        # A top-level archzoo-NAME/ is what `archzoo new` wrote, and no package of ours.
        top = [f for f in root.glob("*/pyproject.toml") if not f.match("archzoo-*/*")]
        files = sorted([*top, *root.glob("plugins/*/pyproject.toml")])
        projects = {
            file.parent: tomllib.loads(file.read_text(encoding="utf-8"))["project"]
            for file in files
        }
        metadata["dependencies"] = [
            f"{project['name']} @ {folder.as_uri()}" for folder, project in projects.items()
        ]
        metadata["optional-dependencies"] = projects[root / "core"]["optional-dependencies"]

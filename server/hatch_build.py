"""Pins core to this package's version: `archzoo.cli` may change from release to release."""

from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface


class PinCore(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        core = f"archzoo-core=={metadata['version']}"
        metadata["dependencies"] = [core, *self.config["dependencies"]]

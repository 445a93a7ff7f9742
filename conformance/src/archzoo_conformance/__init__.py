"""Proves that an archzoo plugin or checkpoint computes what its reference computes.

Names are imported on first use, so that the command line and pytest start without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from archzoo_conformance.pytest_plugin import plugin_tests
    from archzoo_conformance.references import KnownFault, Plain, PlainDraft, Twin, Unsupported

__all__ = ["KnownFault", "Plain", "PlainDraft", "Twin", "Unsupported", "plugin_tests"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = "pytest_plugin" if name == "plugin_tests" else "references"
        return getattr(import_module(f"{__name__}.{home}"), name)

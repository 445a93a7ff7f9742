"""IBM's Granite 4 hybrids."""

from archzoo import Architecture, hookimpl
from archzoo_granite.granitemoehybrid import GRANITEMOEHYBRID


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [GRANITEMOEHYBRID]

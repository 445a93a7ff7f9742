"""The Jais 2 architecture."""

from archzoo import Architecture, hookimpl
from archzoo_jais.jais2 import JAIS2


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [JAIS2]

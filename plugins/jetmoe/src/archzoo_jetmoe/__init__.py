"""The JetMoE architecture."""

from archzoo import Architecture, hookimpl
from archzoo_jetmoe.jetmoe import JETMOE


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [JETMOE]

"""SK Telecom's A.X K1 architecture."""

from archzoo import Architecture, hookimpl
from archzoo_axk.axk1 import AXK1


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [AXK1]

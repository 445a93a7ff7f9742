"""SK Telecom's A.X K1 and K2 architectures."""

from archzoo import Architecture, hookimpl
from archzoo_axk.axk1 import AXK1
from archzoo_axk.axk2 import AXK2


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [AXK1, AXK2]

"""Ai2's Molmo 2 and Molmo 3 architectures."""

from archzoo import Architecture, hookimpl
from archzoo_molmo.molmo2 import MOLMO2
from archzoo_molmo.molmo3 import MOLMO3


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [MOLMO2, MOLMO3]

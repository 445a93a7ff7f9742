"""The Apertus architectures."""

from archzoo import Architecture, hookimpl
from archzoo_apertus.apertus import APERTUS


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [APERTUS]

"""The Apertus architectures."""

from archzoo import Architecture, hookimpl
from archzoo_apertus.apertus import APERTUS
from archzoo_apertus.apertus1p5 import APERTUS1P5_TEXT


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [APERTUS, APERTUS1P5_TEXT]

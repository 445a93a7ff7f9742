"""The Apertus architecture for archzoo."""

from archzoo import Architecture, hookimpl
from archzoo_apertus.model import ARCHITECTURE


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [ARCHITECTURE]

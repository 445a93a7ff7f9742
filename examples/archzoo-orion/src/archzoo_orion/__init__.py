"""The Orion architecture for archzoo."""

from archzoo import Architecture, hookimpl
from archzoo_orion.model import ARCHITECTURE


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [ARCHITECTURE]

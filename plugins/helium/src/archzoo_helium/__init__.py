"""Kyutai's Helium architecture."""

from archzoo import Architecture, hookimpl
from archzoo_helium.helium import HELIUM


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [HELIUM]

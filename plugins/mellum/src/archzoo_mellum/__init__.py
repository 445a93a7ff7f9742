"""JetBrains' Mellum architecture."""

from archzoo import Architecture, hookimpl
from archzoo_mellum.mellum import MELLUM


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [MELLUM]

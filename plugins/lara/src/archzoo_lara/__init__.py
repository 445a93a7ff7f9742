"""The Lara Mini architecture."""

from archzoo import Architecture, hookimpl
from archzoo_lara.lara_mini import LARA_MINI


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [LARA_MINI]

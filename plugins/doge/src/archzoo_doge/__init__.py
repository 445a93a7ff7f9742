"""SmallDoge's Doge architecture."""

from archzoo import Architecture, hookimpl
from archzoo_doge.doge import DOGE


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [DOGE]

"""The Dory architecture."""

from archzoo import Architecture, hookimpl
from archzoo_dory.dory import DORY


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [DORY]

"""Families with routed experts."""

from archzoo import Architecture, hookimpl
from archzoo_moe.olmoe import OLMOE


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [OLMOE]

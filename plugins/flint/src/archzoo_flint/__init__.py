"""The Flint architecture."""

from archzoo import Architecture, hookimpl
from archzoo_flint.flint import FLINT


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [FLINT]

"""Poolside's Laguna architecture."""

from archzoo import Architecture, hookimpl
from archzoo_laguna.laguna import LAGUNA


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [LAGUNA]

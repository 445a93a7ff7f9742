"""Naver's HyperCLOVA X architecture."""

from archzoo import Architecture, hookimpl
from archzoo_hyperclovax.hyperclovax import HYPERCLOVAX


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [HYPERCLOVAX]

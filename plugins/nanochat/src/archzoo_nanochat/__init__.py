"""The nanochat architecture."""

from archzoo import Architecture, hookimpl
from archzoo_nanochat.nanochat import NANOCHAT


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [NANOCHAT]

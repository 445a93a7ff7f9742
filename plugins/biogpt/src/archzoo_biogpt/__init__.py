"""Microsoft's BioGPT architecture."""

from archzoo import Architecture, hookimpl
from archzoo_biogpt.biogpt import BIOGPT


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [BIOGPT]

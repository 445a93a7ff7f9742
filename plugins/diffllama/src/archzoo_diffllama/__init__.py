"""The DiffLlama architecture."""

from archzoo import Architecture, hookimpl
from archzoo_diffllama.diffllama import DIFFLLAMA


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [DIFFLLAMA]

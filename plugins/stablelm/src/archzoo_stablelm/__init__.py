"""The StableLM architecture."""

from archzoo import Architecture, hookimpl
from archzoo_stablelm.stablelm import STABLELM


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [STABLELM]

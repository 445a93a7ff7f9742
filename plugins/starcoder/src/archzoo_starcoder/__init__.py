"""The StarCoder2 architecture."""

from archzoo import Architecture, hookimpl
from archzoo_starcoder.starcoder2 import STARCODER2


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [STARCODER2]

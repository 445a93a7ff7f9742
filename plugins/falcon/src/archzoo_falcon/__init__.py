"""TII's Falcon architectures."""

from archzoo import Architecture, hookimpl
from archzoo_falcon.falcon import FALCON


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [FALCON]

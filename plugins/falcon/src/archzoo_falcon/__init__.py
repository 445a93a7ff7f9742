"""TII's Falcon architectures."""

from archzoo import Architecture, hookimpl
from archzoo_falcon.falcon import FALCON
from archzoo_falcon.falcon_h1 import FALCON_H1
from archzoo_falcon.falcon_mamba import FALCON_MAMBA


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [FALCON, FALCON_H1, FALCON_MAMBA]

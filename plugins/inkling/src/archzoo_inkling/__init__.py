"""Inkling and Inkling 2."""

from archzoo import Architecture, hookimpl
from archzoo_inkling.inkling import INKLING
from archzoo_inkling.inkling2 import INKLING2


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [INKLING, INKLING2]

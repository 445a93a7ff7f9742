"""Inkling, Inkling 2 and Inkling 2 Loop."""

from archzoo import Architecture, hookimpl
from archzoo_inkling.inkling import INKLING
from archzoo_inkling.inkling2 import INKLING2
from archzoo_inkling.inkling2_loop import INKLING2_LOOP


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [INKLING, INKLING2, INKLING2_LOOP]

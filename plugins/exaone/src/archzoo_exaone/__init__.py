"""The EXAONE families."""

from archzoo import Architecture, hookimpl
from archzoo_exaone.exaone3 import EXAONE3
from archzoo_exaone.exaone4 import EXAONE4


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [EXAONE3, EXAONE4]

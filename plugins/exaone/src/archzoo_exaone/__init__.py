"""The EXAONE families."""

from archzoo import Architecture, hookimpl
from archzoo_exaone.exaone3 import EXAONE3
from archzoo_exaone.exaone4 import EXAONE4
from archzoo_exaone.exaone_moe import EXAONE_MOE


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [EXAONE3, EXAONE4, EXAONE_MOE]

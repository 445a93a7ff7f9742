"""Baidu's ERNIE 4.5 architectures."""

from archzoo import Architecture, hookimpl
from archzoo_ernie.ernie4_5 import ERNIE4_5
from archzoo_ernie.ernie4_5_moe import ERNIE4_5_MOE


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [ERNIE4_5, ERNIE4_5_MOE]

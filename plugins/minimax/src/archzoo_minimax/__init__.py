"""MiniMax-M2."""

from archzoo import Architecture, hookimpl
from archzoo_minimax.minimax_m2 import MINIMAX_M2


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [MINIMAX_M2]

"""MiniMax-Text-01, M1, M2 and M3."""

from archzoo import Architecture, hookimpl
from archzoo_minimax.minimax import MINIMAX
from archzoo_minimax.minimax_m2 import MINIMAX_M2
from archzoo_minimax.minimax_m3 import MINIMAX_M3


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [MINIMAX, MINIMAX_M2, MINIMAX_M3]

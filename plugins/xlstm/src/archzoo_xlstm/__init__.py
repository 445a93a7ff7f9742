"""The xLSTM architecture."""

from archzoo import Architecture, hookimpl
from archzoo_xlstm.xlstm import XLSTM


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [XLSTM]

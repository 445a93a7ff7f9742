"""Microsoft's BitNet architecture."""

from archzoo import Architecture, hookimpl
from archzoo_bitnet.bitnet import BITNET


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [BITNET]

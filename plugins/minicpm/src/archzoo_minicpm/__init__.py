"""The MiniCPM architectures."""

from archzoo import Architecture, hookimpl
from archzoo_minicpm.minicpm3 import MINICPM3
from archzoo_minicpm.minicpm5_moe import MINICPM5_MOE


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [MINICPM5_MOE, MINICPM3]

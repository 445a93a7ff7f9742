"""MiMo-V2-Flash."""

from archzoo import Architecture, hookimpl
from archzoo_mimo.mimo_v2_flash import MIMO_V2_FLASH


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [MIMO_V2_FLASH]

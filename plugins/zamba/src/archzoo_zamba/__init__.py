"""Zyphra's Zamba and Zamba2 architectures."""

from archzoo import Architecture, hookimpl
from archzoo_zamba.zamba import ZAMBA
from archzoo_zamba.zamba2 import ZAMBA2


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [ZAMBA, ZAMBA2]

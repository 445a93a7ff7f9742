"""Zyphra's ZAYA1 architecture."""

from archzoo import Architecture, hookimpl
from archzoo_zaya.zaya import ZAYA


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [ZAYA]

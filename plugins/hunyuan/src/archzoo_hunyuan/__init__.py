"""Hy3."""

from archzoo import Architecture, hookimpl
from archzoo_hunyuan.hy_v3 import HY_V3


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [HY_V3]

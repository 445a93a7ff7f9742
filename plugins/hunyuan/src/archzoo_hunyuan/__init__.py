"""Hy3 and Hy4."""

from archzoo import Architecture, hookimpl
from archzoo_hunyuan.hy_v3 import HY_V3
from archzoo_hunyuan.hy_v4 import HY_V4


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [HY_V3, HY_V4]

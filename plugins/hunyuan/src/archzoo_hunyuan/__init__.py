"""Tencent's Hunyuan, Hy and Youtu architectures."""

from archzoo import Architecture, hookimpl
from archzoo_hunyuan.hunyuan_v1_dense import HUNYUAN_V1_DENSE
from archzoo_hunyuan.hunyuan_v1_moe import HUNYUAN_V1_MOE
from archzoo_hunyuan.hy_v3 import HY_V3
from archzoo_hunyuan.hy_v4 import HY_V4
from archzoo_hunyuan.youtu import YOUTU


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [HY_V3, YOUTU, HUNYUAN_V1_DENSE, HUNYUAN_V1_MOE, HY_V4]

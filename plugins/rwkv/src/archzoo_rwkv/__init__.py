"""The RWKV-4 architecture."""

from archzoo import Architecture, hookimpl
from archzoo_rwkv.rwkv import RWKV


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [RWKV]

"""Liquid's LFM architectures."""

from archzoo import Architecture, hookimpl
from archzoo_lfm2.lfm2 import LFM2
from archzoo_lfm2.lfm2_moe import LFM2_MOE
from archzoo_lfm2.lfm3 import LFM3


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [LFM2, LFM2_MOE, LFM3]

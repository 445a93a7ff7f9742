"""Liquid's LFM2."""

from archzoo import Architecture, hookimpl
from archzoo_lfm2.lfm2 import LFM2


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [LFM2]

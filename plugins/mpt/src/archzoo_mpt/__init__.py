"""MosaicML's MPT architecture."""

from archzoo import Architecture, hookimpl
from archzoo_mpt.mpt import MPT


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [MPT]

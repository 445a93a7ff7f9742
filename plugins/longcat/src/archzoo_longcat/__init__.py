"""Meituan's LongCat-Flash architecture."""

from archzoo import Architecture, hookimpl
from archzoo_longcat.longcat_flash import LONGCAT_FLASH


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [LONGCAT_FLASH]

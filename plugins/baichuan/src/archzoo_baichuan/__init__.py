"""Baichuan 1 and 2."""

from archzoo import Architecture, hookimpl
from archzoo_baichuan.baichuan import BAICHUAN


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [BAICHUAN]

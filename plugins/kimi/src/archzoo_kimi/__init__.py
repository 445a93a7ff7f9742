"""Moonshot's Kimi Linear."""

from archzoo import Architecture, hookimpl
from archzoo_kimi.kimi_linear import KIMI_LINEAR


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [KIMI_LINEAR]

"""Rednote's dots.llm1 architecture."""

from archzoo import Architecture, hookimpl
from archzoo_dots.dots1 import DOTS1


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [DOTS1]

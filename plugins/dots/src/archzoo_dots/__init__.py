"""Rednote's dots.llm1 and dots3-note architectures."""

from archzoo import Architecture, hookimpl
from archzoo_dots.dots1 import DOTS1
from archzoo_dots.dots3_note import DOTS3_NOTE


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [DOTS1, DOTS3_NOTE]

"""The Aria architecture."""

from archzoo import Architecture, hookimpl
from archzoo_aria.aria_text import ARIA_TEXT


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [ARIA_TEXT]

"""AI21's Jamba architecture."""

from archzoo import Architecture, hookimpl
from archzoo_jamba.jamba import JAMBA


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [JAMBA]

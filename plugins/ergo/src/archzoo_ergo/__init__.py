"""The Ergo architecture."""

from archzoo import Architecture, hookimpl
from archzoo_ergo.ergo import ERGO


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [ERGO]

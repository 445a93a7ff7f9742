"""The Kolibri 1 architecture."""

from archzoo import Architecture, hookimpl
from archzoo_kolibri.kolibri1 import KOLIBRI1


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [KOLIBRI1]

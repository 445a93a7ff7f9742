"""The Kolibri 1 and 1.1 architectures."""

from archzoo import Architecture, hookimpl
from archzoo_kolibri.kolibri1 import KOLIBRI1
from archzoo_kolibri.kolibri1_1 import KOLIBRI1_1


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [KOLIBRI1, KOLIBRI1_1]

"""The dense OLMo families."""

from archzoo import Architecture, hookimpl
from archzoo_olmo2.olmo2 import OLMO2
from archzoo_olmo2.olmo3 import OLMO3


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [OLMO2, OLMO3]

"""Ai2's OLMo and FlexOlmo architectures."""

from archzoo import Architecture, hookimpl
from archzoo_olmo.flex_olmo import FLEX_OLMO
from archzoo_olmo.olmo import OLMO


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [OLMO, FLEX_OLMO]

"""Ai2's OLMo, FlexOlmo and OLMo Hybrid architectures."""

from archzoo import Architecture, hookimpl
from archzoo_olmo.flex_olmo import FLEX_OLMO
from archzoo_olmo.olmo import OLMO
from archzoo_olmo.olmo_hybrid import OLMO_HYBRID


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [OLMO, FLEX_OLMO, OLMO_HYBRID]

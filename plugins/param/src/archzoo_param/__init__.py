"""BharatGen's Param2 architecture."""

from archzoo import Architecture, hookimpl
from archzoo_param.param2moe import PARAM2MOE


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [PARAM2MOE]

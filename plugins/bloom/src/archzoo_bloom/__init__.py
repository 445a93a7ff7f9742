"""The BLOOM architecture."""

from archzoo import Architecture, hookimpl
from archzoo_bloom.bloom import BLOOM


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [BLOOM]

"""The Beam architecture."""

from archzoo import Architecture, hookimpl
from archzoo_beam.beam import BEAM


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [BEAM]

"""Phi-3-small."""

from archzoo import Architecture, hookimpl
from archzoo_phi3small.phi3small import PHI3SMALL


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [PHI3SMALL]

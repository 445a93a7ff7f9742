"""Meta's Code World Model architecture."""

from archzoo import Architecture, hookimpl
from archzoo_cwm.cwm import CWM


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [CWM]

"""NVIDIA's Nemotron architectures."""

from archzoo import Architecture, hookimpl
from archzoo_nemotron.nemotron import NEMOTRON
from archzoo_nemotron.nemotron_h import NEMOTRON_H


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [NEMOTRON_H, NEMOTRON]

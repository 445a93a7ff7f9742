"""Arcee's AFM and Trinity architectures."""

from archzoo import Architecture, hookimpl
from archzoo_arcee.afmoe import AFMOE
from archzoo_arcee.arcee import ARCEE


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [ARCEE, AFMOE]

"""Adept's Persimmon architecture."""

from archzoo import Architecture, hookimpl
from archzoo_persimmon.persimmon import PERSIMMON


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [PERSIMMON]

"""Ministral 3."""

from archzoo import Architecture, hookimpl
from archzoo_mistral.ministral3 import MINISTRAL3


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [MINISTRAL3]

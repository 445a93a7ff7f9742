"""Mistral's recent architectures."""

from archzoo import Architecture, hookimpl
from archzoo_mistral.ministral3 import MINISTRAL3
from archzoo_mistral.mistral4 import MISTRAL4
from archzoo_mistral.mistral_large4 import MISTRAL_LARGE4


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [MINISTRAL3, MISTRAL4, MISTRAL_LARGE4]

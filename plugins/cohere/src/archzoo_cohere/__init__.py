"""Cohere's Command families."""

from archzoo import Architecture, hookimpl
from archzoo_cohere.cohere import COHERE
from archzoo_cohere.cohere2 import COHERE2
from archzoo_cohere.cohere2_moe import COHERE2_MOE
from archzoo_cohere.cohere_compass import COHERE_COMPASS_TEXT


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [COHERE, COHERE2, COHERE2_MOE, COHERE_COMPASS_TEXT]

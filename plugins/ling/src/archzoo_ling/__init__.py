"""inclusionAI's Ling 3."""

from archzoo import Architecture, hookimpl
from archzoo_ling.bailing_hybrid import BAILING_HYBRID


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [BAILING_HYBRID]

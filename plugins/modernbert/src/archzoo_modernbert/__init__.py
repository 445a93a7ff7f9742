"""The ModernBERT decoder architecture."""

from archzoo import Architecture, hookimpl
from archzoo_modernbert.modernbert_decoder import MODERNBERT_DECODER


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [MODERNBERT_DECODER]

"""Google's RecurrentGemma architecture."""

from archzoo import Architecture, hookimpl
from archzoo_griffin.recurrent_gemma import RECURRENT_GEMMA


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [RECURRENT_GEMMA]

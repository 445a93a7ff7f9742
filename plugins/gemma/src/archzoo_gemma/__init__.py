"""The Gemma families."""

from archzoo import Architecture, ChatFormat, hookimpl
from archzoo_gemma.chat_formats import FORMATS
from archzoo_gemma.gemma import GEMMA
from archzoo_gemma.gemma2 import GEMMA2
from archzoo_gemma.gemma3 import GEMMA3
from archzoo_gemma.gemma3n import GEMMA3N_TEXT
from archzoo_gemma.gemma4 import GEMMA4
from archzoo_gemma.gemma4_unified import GEMMA4_UNIFIED
from archzoo_gemma.vaultgemma import VAULTGEMMA


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [GEMMA, GEMMA2, GEMMA3, GEMMA4, GEMMA4_UNIFIED, VAULTGEMMA, GEMMA3N_TEXT]


@hookimpl
def archzoo_chat_formats() -> list[ChatFormat]:
    return FORMATS

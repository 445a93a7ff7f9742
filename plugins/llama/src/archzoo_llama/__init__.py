"""Llama and the families derived from it."""

from archzoo import Architecture, ChatFormat, hookimpl
from archzoo_llama.chat_formats import FORMATS
from archzoo_llama.granite import GRANITE
from archzoo_llama.internlm2 import INTERNLM2
from archzoo_llama.internlm3 import INTERNLM3
from archzoo_llama.iquestcoder import IQUESTCODER
from archzoo_llama.llama import LLAMA
from archzoo_llama.llama4 import LLAMA4_TEXT
from archzoo_llama.mistral import MISTRAL
from archzoo_llama.phi3 import PHI3
from archzoo_llama.smollm3 import SMOLLM3


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [LLAMA, MISTRAL, PHI3, INTERNLM2, INTERNLM3, IQUESTCODER, SMOLLM3, GRANITE, LLAMA4_TEXT]


@hookimpl
def archzoo_chat_formats() -> list[ChatFormat]:
    return FORMATS

"""GPT-J, GPT-NeoX and the families derived from them."""

from archzoo import Architecture, hookimpl
from archzoo_gptj.codegen import CODEGEN
from archzoo_gptj.gpt_neox import GPT_NEOX
from archzoo_gptj.gpt_neox_japanese import GPT_NEOX_JAPANESE
from archzoo_gptj.gptj import GPTJ


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [GPT_NEOX, GPTJ, CODEGEN, GPT_NEOX_JAPANESE]

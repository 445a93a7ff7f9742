"""GPT, GPT-2, GPT-Neo and StarCoder's GPTBigCode."""

from archzoo import Architecture, hookimpl
from archzoo_gpt2.gpt2 import GPT2
from archzoo_gpt2.gpt_bigcode import GPT_BIGCODE
from archzoo_gpt2.gpt_neo import GPT_NEO
from archzoo_gpt2.openai_gpt import OPENAI_GPT


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [GPT2, GPT_BIGCODE, GPT_NEO, OPENAI_GPT]

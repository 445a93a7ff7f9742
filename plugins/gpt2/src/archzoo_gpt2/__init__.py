"""GPT-2 and GPTBigCode."""

from archzoo import Architecture, hookimpl
from archzoo_gpt2.gpt2 import GPT2
from archzoo_gpt2.gpt_bigcode import GPT_BIGCODE


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [GPT2, GPT_BIGCODE]

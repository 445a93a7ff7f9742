"""OpenAI's gpt-oss."""

from archzoo import Architecture, hookimpl
from archzoo_gptoss.gpt_oss import GPT_OSS


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [GPT_OSS]

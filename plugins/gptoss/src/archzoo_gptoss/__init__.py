"""OpenAI's gpt-oss."""

from archzoo import Architecture, ChatFormat, hookimpl
from archzoo_gptoss.chat_formats import FORMATS
from archzoo_gptoss.gpt_oss import GPT_OSS


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [GPT_OSS]


@hookimpl
def archzoo_chat_formats() -> list[ChatFormat]:
    return FORMATS

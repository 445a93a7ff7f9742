"""DeepSeek-V3."""

from archzoo import Architecture, ChatFormat, hookimpl
from archzoo_deepseek.chat_formats import FORMATS
from archzoo_deepseek.deepseek_v3 import DEEPSEEK_V3


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [DEEPSEEK_V3]


@hookimpl
def archzoo_chat_formats() -> list[ChatFormat]:
    return FORMATS

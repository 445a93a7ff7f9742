"""DeepSeek-V3, V3.2 and V4."""

from archzoo import Architecture, ChatFormat, hookimpl
from archzoo_deepseek.chat_formats import FORMATS
from archzoo_deepseek.deepseek_v2 import DEEPSEEK_V2
from archzoo_deepseek.deepseek_v3 import DEEPSEEK_V3
from archzoo_deepseek.deepseek_v4 import DEEPSEEK_V4
from archzoo_deepseek.deepseek_v32 import DEEPSEEK_V32


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [DEEPSEEK_V2, DEEPSEEK_V3, DEEPSEEK_V32, DEEPSEEK_V4]


@hookimpl
def archzoo_chat_formats() -> list[ChatFormat]:
    return FORMATS

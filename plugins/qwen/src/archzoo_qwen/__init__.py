"""The dense Qwen families."""

from archzoo import Architecture, ChatFormat, hookimpl
from archzoo_qwen.chat_formats import FORMATS
from archzoo_qwen.qwen1 import QWEN
from archzoo_qwen.qwen2 import QWEN2
from archzoo_qwen.qwen3 import QWEN3


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [QWEN, QWEN2, QWEN3]


@hookimpl
def archzoo_chat_formats() -> list[ChatFormat]:
    return FORMATS

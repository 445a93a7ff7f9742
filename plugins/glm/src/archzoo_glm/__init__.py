"""ChatGLM, GLM-4 and GLM-4.5."""

from archzoo import Architecture, ChatFormat, hookimpl
from archzoo_glm.chat_formats import FORMATS
from archzoo_glm.chatglm import CHATGLM
from archzoo_glm.glm import GLM
from archzoo_glm.glm4 import GLM4
from archzoo_glm.glm4_moe import GLM4_MOE


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [CHATGLM, GLM, GLM4, GLM4_MOE]


@hookimpl
def archzoo_chat_formats() -> list[ChatFormat]:
    return FORMATS

"""ChatGLM and GLM-4."""

from archzoo import Architecture, hookimpl
from archzoo_glm.chatglm import CHATGLM
from archzoo_glm.glm import GLM
from archzoo_glm.glm4 import GLM4


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [CHATGLM, GLM, GLM4]

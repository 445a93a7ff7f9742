"""ChatGLM, GLM-4, GLM-4.5, GLM-4.7-Flash, GLM-5 and GLM-5-Next."""

from archzoo import Architecture, ChatFormat, hookimpl
from archzoo_glm.chat_formats import FORMATS
from archzoo_glm.chatglm import CHATGLM
from archzoo_glm.glm import GLM
from archzoo_glm.glm4 import GLM4
from archzoo_glm.glm4_moe import GLM4_MOE
from archzoo_glm.glm4_moe_lite import GLM4_MOE_LITE
from archzoo_glm.glm5_next import GLM5_NEXT
from archzoo_glm.glm_moe_dsa import GLM_MOE_DSA


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [CHATGLM, GLM, GLM4, GLM4_MOE, GLM4_MOE_LITE, GLM_MOE_DSA, GLM5_NEXT]


@hookimpl
def archzoo_chat_formats() -> list[ChatFormat]:
    return FORMATS

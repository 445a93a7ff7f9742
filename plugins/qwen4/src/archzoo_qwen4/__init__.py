"""Qwen4: dense, MoE and the experimental release."""

from archzoo import Architecture, hookimpl
from archzoo_qwen4.qwen4 import QWEN4
from archzoo_qwen4.qwen4_moe import QWEN4_EXP, QWEN4_MOE


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [QWEN4, QWEN4_MOE, QWEN4_EXP]

"""Qwen's hybrids of Gated DeltaNet and attention."""

from archzoo import Architecture, hookimpl
from archzoo_qwen3next.qwen3_5 import QWEN3_5
from archzoo_qwen3next.qwen3_5_moe import QWEN3_5_MOE
from archzoo_qwen3next.qwen3_next import QWEN3_NEXT


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [QWEN3_NEXT, QWEN3_5, QWEN3_5_MOE]

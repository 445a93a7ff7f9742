"""Mixture-of-experts (MoE) families."""

from archzoo import Architecture, hookimpl
from archzoo_moe.dbrx import DBRX
from archzoo_moe.granitemoe import GRANITEMOE
from archzoo_moe.grok1 import GROK1
from archzoo_moe.mixtral import MIXTRAL
from archzoo_moe.olmoe import OLMOE
from archzoo_moe.qwen2_moe import QWEN2_MOE
from archzoo_moe.qwen3_moe import QWEN3_MOE


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [OLMOE, MIXTRAL, QWEN2_MOE, QWEN3_MOE, GRANITEMOE, DBRX, GROK1]

"""Qwen3.5's language model with an MoE in every block, alone or from a multimodal checkpoint."""

from typing import Annotated

from archzoo import Architecture, Module
from archzoo.layers import RopeSpec
from archzoo_qwen3next import examples, moe
from archzoo_qwen3next.hybrid import HybridForCausalLM, weight_map
from archzoo_qwen3next.mtp import MTP
from archzoo_qwen3next.qwen3_5 import PROJECTIONS, TEXT_ROPE


class Qwen3_5MoeConfig(moe.MoeConfig):
    section = "text_config"

    vocab_size: int = 248320
    num_hidden_layers: int = 40
    num_experts: int = 256
    num_experts_per_tok: int = 8
    rope: Annotated[RopeSpec, TEXT_ROPE] = RopeSpec(partial=0.25)

    def mlp(self, i: int) -> Module:
        return moe.SparseMLP(self, normalize=True)


class Qwen3_5MoeForCausalLM(HybridForCausalLM):
    pass


QWEN3_5_MOE = Architecture(
    entry_class=Qwen3_5MoeForCausalLM,
    config=Qwen3_5MoeConfig,
    weights=lambda c: weight_map(c, PROJECTIONS | moe.WEIGHTS),
    model_type="qwen3_5_moe_text",
    model_types=["qwen3_5_moe"],
    class_names=["Qwen3_5MoeForConditionalGeneration"],
    examples=examples.QWEN3_5_MOE,
    mtp=MTP,
)

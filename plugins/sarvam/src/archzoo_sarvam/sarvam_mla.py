"""Sarvam-105B: DeepSeek-V3, under other names for keys."""

from typing import Annotated

from archzoo import Architecture, key
from archzoo.layers import RopeKeys, RopeSpec
from archzoo_deepseek.decoder import DeepseekMoeForCausalLM
from archzoo_deepseek.deepseek_v3 import DeepseekV3Config, weights
from archzoo_sarvam import examples


class SarvamMLAConfig(DeepseekV3Config):
    vocab_size: int = 262144
    hidden_size: int = 4096
    intermediate_size: int = 16384
    num_hidden_layers: int = 32
    first_k_dense_replace: int = 1
    num_attention_heads: int = 64
    q_lora_rank: int | None = None
    n_routed_experts: int = key(128, "num_local_experts", "num_experts")
    n_shared_experts: int = key(1, "num_shared_experts")
    n_group: int = 1
    topk_group: int = 1
    rope: Annotated[RopeSpec, RopeKeys(kinds=(("deepseek_yarn", "yarn"),))] = RopeSpec()


class SarvamMLAForCausalLM(DeepseekMoeForCausalLM):
    pass


SARVAM_MLA = Architecture(
    entry_class=SarvamMLAForCausalLM,
    config=SarvamMLAConfig,
    weights=weights,
    model_type="sarvam_mla",
    examples=examples.SARVAM_MLA,
    class_names=["DeepseekV3ForCausalLM"],
)

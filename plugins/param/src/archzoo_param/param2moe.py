"""Param2: Sarvam-30B's design, with other defaults."""

from archzoo import Architecture, key
from archzoo.layers import RopeSpec
from archzoo_deepseek.decoder import DeepseekMoeForCausalLM
from archzoo_param import examples
from archzoo_sarvam.sarvam_moe import SarvamMoEConfig, weights


class Param2MoeConfig(SarvamMoEConfig):
    vocab_size: int = 128000
    hidden_size: int = 2048
    intermediate_size: int = 9216
    moe_intermediate_size: int = 2048
    num_hidden_layers: int = 21
    num_attention_heads: int = 32
    num_key_value_heads: int = 8
    n_routed_experts: int = key(64, "num_local_experts", "num_experts")
    n_shared_experts: int = key(2, "num_shared_experts")
    max_position_embeddings: int = 32768
    tie_word_embeddings: bool = True
    rope: RopeSpec = RopeSpec(theta=5e5, partial=1)


class Param2MoEForCausalLM(DeepseekMoeForCausalLM):
    pass


PARAM2MOE = Architecture(
    entry_class=Param2MoEForCausalLM,
    config=Param2MoeConfig,
    weights=weights,
    model_type="param2moe",
    examples=examples.PARAM2MOE,
    class_names=["Glm4MoeForCausalLM"],
)

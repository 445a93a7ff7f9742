"""Solar Open: GLM-4.5 with full RoPE, and experts in every block."""

from typing import Literal

from archzoo import Architecture
from archzoo.layers import RopeSpec
from archzoo_deepseek.decoder import DeepseekMoeForCausalLM
from archzoo_glm.glm4_moe import Glm4MoeConfig, weights
from archzoo_solar import examples


class SolarOpenConfig(Glm4MoeConfig):
    vocab_size: int = 196608
    moe_intermediate_size: int = 1280
    num_hidden_layers: int = 48
    first_k_dense_replace: Literal[0] = 0
    num_attention_heads: int = 64
    head_dim: int = 128
    use_qk_norm: Literal[False] = False
    rope: RopeSpec = RopeSpec(theta=1e6, partial=1)


class SolarOpenForCausalLM(DeepseekMoeForCausalLM):
    pass


SOLAR_OPEN = Architecture(
    entry_class=SolarOpenForCausalLM,
    config=SolarOpenConfig,
    weights=weights,
    model_type="solar_open",
    examples=examples.SOLAR_OPEN,
)

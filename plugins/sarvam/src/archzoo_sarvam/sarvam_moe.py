"""Sarvam-30B: GLM-4.5 with full RoPE and QK-norm, under other names for keys and tensors."""

from typing import Literal

from archzoo import Architecture, WeightMap, key
from archzoo.layers import RopeSpec
from archzoo_deepseek.decoder import FEED_FORWARD, ROUTER, DeepseekMoeForCausalLM, weight_map
from archzoo_glm.glm4_moe import Glm4MoeConfig
from archzoo_sarvam import examples


class SarvamMoEConfig(Glm4MoeConfig):
    vocab_size: int = 262144
    intermediate_size: int = 8192
    moe_intermediate_size: int = 1024
    num_hidden_layers: int = 19
    num_attention_heads: int = 64
    num_key_value_heads: int = 4
    head_dim: int = 64
    attention_bias: bool = key(False, "use_qkv_bias")
    use_qk_norm: bool = True
    n_routed_experts: int = key(128, "num_local_experts", "num_experts")
    n_shared_experts: int = key(1, "num_shared_experts")
    num_experts_per_tok: int = 6
    routed_scaling_factor: float = 2.5
    score_function: Literal["sigmoid"] = "sigmoid"
    use_bias: Literal[False] = False
    rms_norm_eps: float = 1e-6
    rope: RopeSpec = RopeSpec(theta=8e6, partial=1)


class SarvamMoEForCausalLM(DeepseekMoeForCausalLM):
    pass


def weights(c: SarvamMoEConfig) -> WeightMap:
    own = {
        "attn.{q,k,v}": ["attention.query_key_value", "self_attn.{}_proj"],
        "attn.o": ["attention.dense", "self_attn.o_proj"],
        "attn.{q,k}_norm": ["attention.{query,key}_layernorm", "self_attn.{}_norm"],
        ROUTER: ["mlp.gate.{weight,expert_bias}", FEED_FORWARD[ROUTER]],
    }
    base = weight_map(c, own)
    model = base.model | {"embed": ["model.word_embeddings", "model.embed_tokens"]}
    return WeightMap(model, blocks=base.blocks, block=base.block, ignore=base.ignore)


SARVAM_MOE = Architecture(
    entry_class=SarvamMoEForCausalLM,
    config=SarvamMoEConfig,
    weights=weights,
    model_type="sarvam_moe",
    examples=examples.SARVAM_MOE,
    class_names=["Glm4MoeForCausalLM"],
)

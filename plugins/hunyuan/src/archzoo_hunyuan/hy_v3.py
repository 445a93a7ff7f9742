"""Tencent's Hy3 (`hy_v3`): grouped-query attention with QK-norm, in DeepSeek's MoE decoder."""

from typing import Literal

from archzoo import Architecture, WeightMap, key
from archzoo.layers import Attention, RMSNorm, RopeSpec, Rotary
from archzoo_deepseek.decoder import DeepseekMoeForCausalLM, ListedMoeConfig, weight_map
from archzoo_deepseek.mtp import mtp
from archzoo_hunyuan import examples


class HYV3Config(ListedMoeConfig):
    vocab_size: int = 120832
    hidden_size: int = 4096
    intermediate_size: int = 13312
    moe_intermediate_size: int = 1536
    num_hidden_layers: int = 80
    first_k_dense_replace: int = 1
    num_attention_heads: int = 64
    num_key_value_heads: int = 8
    head_dim: int = 128
    attention_bias: bool = False
    mlp_bias: Literal[False] = False
    n_routed_experts: int = key(192, "num_local_experts", "num_experts")
    n_shared_experts: int = key(1, "num_shared_experts")
    n_group: Literal[1] = 1
    topk_group: Literal[1] = 1
    routed_scaling_factor: float = key(2.826, "router_scaling_factor")
    max_position_embeddings: int = 131072
    rms_norm_eps: float = 1e-5
    rope: RopeSpec = RopeSpec(theta=11_158_840)
    # Published configs state these; transformers assumes these values.
    qk_norm: Literal[True] = True
    norm_topk_prob: Literal[True] = key(True, "route_norm")
    moe_router_use_sigmoid: Literal[True] = True
    moe_router_enable_expert_bias: Literal[True] = True

    def attention(self, i: int) -> Attention:
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            bias=self.attention_bias,
            qk_norm=RMSNorm.per_head(self.rms_norm_eps),
            rotary=Rotary(self.rope),
        )


class HYV3ForCausalLM(DeepseekMoeForCausalLM):
    pass


def weights(c: HYV3Config) -> WeightMap:
    own = {
        "attn.{q,k,v,o}": "self_attn.{}_proj",
        "attn.{q,k}_norm": "self_attn.{}_norm",
        "mlp.router.{weight,selection_bias}": [
            "mlp.{router.gate.weight,expert_bias}",
            "mlp.{gate.weight,e_score_correction_bias}",
        ],
        "shared.{gate,up,down}": ["mlp.shared_mlp.{}_proj", "mlp.shared_experts.{}_proj"],
    }
    return weight_map(c, own)


HY_V3 = Architecture(
    entry_class=HYV3ForCausalLM,
    config=HYV3Config,
    weights=weights,
    model_type="hy_v3",
    examples=examples.HY_V3,
    mtp=mtp(
        weights, norm="final_layernorm", reference="archzoo_deepseek.mtp_references:final_layernorm"
    ),
)

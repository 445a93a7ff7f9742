"""GLM-4.5 (`glm4_moe`): grouped-query attention with partial RoPE, in DeepSeek's MoE decoder."""

from archzoo import Architecture, WeightMap, key
from archzoo.layers import Attention, RMSNorm, RopeSpec, Rotary
from archzoo_deepseek.decoder import DeepseekMoeConfig, DeepseekMoeForCausalLM, weight_map
from archzoo_deepseek.mtp import mtp
from archzoo_glm import examples


class Glm4MoeConfig(DeepseekMoeConfig):
    vocab_size: int = 151552
    hidden_size: int = 4096
    intermediate_size: int = 10944
    moe_intermediate_size: int = 1408
    num_hidden_layers: int = 46
    first_k_dense_replace: int = 1
    num_attention_heads: int = 96
    num_key_value_heads: int = 8
    head_dim: int | None = None
    attention_bias: bool = False
    use_qk_norm: bool = False
    n_routed_experts: int = key(128, "num_local_experts")
    n_group: int = 1
    topk_group: int = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.0
    max_position_embeddings: int = 131072
    rms_norm_eps: float = 1e-5
    rope: RopeSpec = RopeSpec(partial=0.5)

    def attention(self, i: int) -> Attention:
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            bias=self.attention_bias,
            out_bias=False,
            qk_norm=RMSNorm.per_head(self.rms_norm_eps) if self.use_qk_norm else None,
            rotary=Rotary(self.rope),
        )


class Glm4MoeForCausalLM(DeepseekMoeForCausalLM):
    pass


def weights(c: Glm4MoeConfig) -> WeightMap:
    attention = {"attn.{q,k,v,o}": "self_attn.{}_proj", "attn.{q,k}_norm": "self_attn.{}_norm"}
    return weight_map(c, attention)


GLM4_MOE = Architecture(
    entry_class=Glm4MoeForCausalLM,
    config=Glm4MoeConfig,
    weights=weights,
    model_type="glm4_moe",
    examples=examples.GLM4_MOE,
    mtp=mtp(weights),
)

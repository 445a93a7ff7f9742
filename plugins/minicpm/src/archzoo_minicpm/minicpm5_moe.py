"""MiniCPM5-MoE: gated attention in DeepSeek's MoE decoder. A head's gate is stored with its q."""

from typing import Literal

from archzoo import Architecture, Stored, WeightMap, key
from archzoo.layers import Attention, RopeSpec, Rotary
from archzoo_deepseek.decoder import DeepseekMoeForCausalLM, ListedMoeConfig, weight_map
from archzoo_llama.gated import GatedAttention
from archzoo_minicpm import examples


class MiniCPM5MoeConfig(ListedMoeConfig):
    vocab_size: int = 130560
    hidden_size: int = 2048
    intermediate_size: int = 8192
    moe_intermediate_size: int = 512
    num_hidden_layers: int = 28
    first_k_dense_replace: int = 1
    num_attention_heads: int = 32
    num_key_value_heads: int | None = 2
    head_dim: int | None = 128
    attention_bias: bool = False
    use_gated_attention: Literal[True] = True
    n_routed_experts: int = key(160, "num_local_experts")
    num_experts_per_tok: int = 16
    n_group: int = 1
    topk_group: int = 1
    routed_scaling_factor: float = 3.66
    max_position_embeddings: int = 524288
    rms_norm_eps: float = 1e-6
    rope: RopeSpec = RopeSpec(theta=5e6)

    def attention(self, i: int) -> Attention:
        return GatedAttention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            bias=self.attention_bias,
            gate_bias=self.attention_bias,
            rotary=Rotary(self.rope),
        )


class MiniCPM5MoeForCausalLM(DeepseekMoeForCausalLM):
    pass


def weights(c: MiniCPM5MoeConfig) -> WeightMap:
    names = "self_attn.q_proj", "self_attn.q_gate_proj"
    queries = [Stored(name, groups=c.num_attention_heads) for name in names]
    return weight_map(c, {"attn.{q,gate}": queries, "attn.{k,v,o}": "self_attn.{}_proj"})


MINICPM5_MOE = Architecture(
    entry_class=MiniCPM5MoeForCausalLM,
    config=MiniCPM5MoeConfig,
    weights=weights,
    model_type="minicpm5_moe",
    examples=examples.MINICPM5_MOE,
    class_names=["MiniCPM5MoEForCausalLM"],
)

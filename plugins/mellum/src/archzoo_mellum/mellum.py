"""Mellum: Qwen3-MoE with a list of layer types, and RoPE for each type."""

from typing import Any, ClassVar, Literal

from archzoo import Architecture, ByLayer, WeightMap, key
from archzoo.layers import Attention, RMSNorm, Router
from archzoo_deepseek.decoder import ATTENTION, DeepseekMoeForCausalLM, MoeDecoderConfig, weight_map
from archzoo_llama.layer_rope import LayerRopeConfig
from archzoo_mellum import examples


class MellumConfig(MoeDecoderConfig, LayerRopeConfig):
    assumed_rope: ClassVar[dict[str, Any]] = {
        "full_attention": {"rope_theta": 5e5},
        "sliding_attention": {},
    }

    vocab_size: int = 98304
    hidden_size: int = 2304
    intermediate_size: int = 7168
    moe_intermediate_size: int = 896
    num_hidden_layers: int = 28
    mlp_layer_types: ByLayer[Literal["dense", "sparse"]] = None
    num_attention_heads: int = 32
    num_key_value_heads: int = 4
    head_dim: int = 128
    attention_bias: bool = False
    sliding_window: int | None = 1024
    num_experts: int = key(64, "num_local_experts")
    num_experts_per_tok: int = 8
    norm_topk_prob: bool = True
    max_position_embeddings: int = 131072
    rms_norm_eps: float = 1e-6

    def slides(self, i: int) -> bool:
        return False

    def attention(self, i: int) -> Attention:
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            bias=self.attention_bias,
            qk_norm=RMSNorm.per_head(self.rms_norm_eps),
            rotary=self.rotary(i),
            window=self.window(i),
        )

    def has_experts(self, i: int) -> bool:
        return self.mlp_layer_types is None or self.mlp_layer_types[i] == "sparse"

    def router(self) -> Router:
        sizes = self.hidden_size, self.num_experts, self.num_experts_per_tok
        return Router(*sizes, normalize=self.norm_topk_prob)

    def shared_width(self) -> None:
        return None


class MellumForCausalLM(DeepseekMoeForCausalLM):
    pass


def weights(c: MellumConfig) -> WeightMap:
    return weight_map(c, ATTENTION)


MELLUM = Architecture(
    entry_class=MellumForCausalLM,
    config=MellumConfig,
    weights=weights,
    model_type="mellum",
    examples=examples.MELLUM,
)

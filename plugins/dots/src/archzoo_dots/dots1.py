"""dots.llm1: Qwen3's attention in DeepSeek's MoE decoder."""

from typing import Literal

from archzoo import Architecture, WeightMap, WindowedConfig, key
from archzoo.layers import Attention, RMSNorm, RopeSpec, Rotary
from archzoo_deepseek.decoder import (
    ATTENTION,
    DeepseekMoeConfig,
    DeepseekMoeForCausalLM,
    weight_map,
)
from archzoo_dots import examples


class Dots1Config(DeepseekMoeConfig, WindowedConfig):
    vocab_size: int = 152064
    hidden_size: int = 4608
    intermediate_size: int = 10944
    moe_intermediate_size: int = 1408
    num_hidden_layers: int = 62
    first_k_dense_replace: int = 0
    num_attention_heads: int = 32
    num_key_value_heads: int | None = 32
    head_dim: int | None = None
    attention_bias: bool = False
    max_window_layers: int = 62
    n_routed_experts: int = key(..., "num_local_experts")
    n_shared_experts: int
    num_experts_per_tok: int
    n_group: int = 1
    topk_group: int = 1
    norm_topk_prob: bool | None = False
    routed_scaling_factor: float = 1.0
    scoring_func: Literal["sigmoid", "noaux_tc"] = "sigmoid"
    moe_layer_freq: Literal[1] = 1
    rms_norm_eps: float = 1e-6
    rope: RopeSpec = RopeSpec()

    def slides(self, i: int) -> bool:
        return i >= self.max_window_layers

    def attention(self, i: int) -> Attention:
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            bias=self.attention_bias,
            qk_norm=RMSNorm.per_head(self.rms_norm_eps),
            rotary=Rotary(self.rope),
            window=self.window(i),
        )


class Dots1ForCausalLM(DeepseekMoeForCausalLM):
    pass


def weights(c: Dots1Config) -> WeightMap:
    return weight_map(c, ATTENTION)


DOTS1 = Architecture(
    entry_class=Dots1ForCausalLM,
    config=Dots1Config,
    weights=weights,
    model_type="dots1",
    examples=examples.DOTS1,
)

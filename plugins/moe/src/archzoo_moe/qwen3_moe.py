"""Qwen3-MoE: Qwen3's attention with an MoE. A sliding window, if it is on, covers every layer."""

from dataclasses import replace

from archzoo import Architecture, WeightMap, key
from archzoo.layers import Attention, RMSNorm, Rotary
from archzoo_moe import examples
from archzoo_moe.decoder import STACKED_DOWN, STACKED_GATE_UP
from archzoo_moe.qwen import WEIGHTS, QwenMoeConfig, QwenMoeForCausalLM


class Qwen3MoeConfig(QwenMoeConfig):
    intermediate_size: int = 6144
    moe_intermediate_size: int = 768
    num_attention_heads: int = 32
    num_key_value_heads: int = 4
    num_experts: int = key(128, "num_local_experts")
    num_experts_per_tok: int = 8
    attention_bias: bool = False
    sliding_window: int | None = 4096

    def attention(self, i: int) -> Attention:
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            bias=self.attention_bias,
            qk_norm=RMSNorm.per_head(self.rms_norm_eps),
            rotary=Rotary(self.rope),
            window=self.sliding_window if self.use_sliding_window else None,
        )


class Qwen3MoeForCausalLM(QwenMoeForCausalLM):
    pass


def weights(c: Qwen3MoeConfig) -> WeightMap:
    """Qwen3-VL was published with its stacks of experts transposed."""
    if c.model_type != "qwen3_vl_moe":
        return WEIGHTS
    stacks = {"mlp.{gate,up}": STACKED_GATE_UP, "mlp.down": STACKED_DOWN}
    either = {ours: [s, replace(s, transposed=True)] for ours, s in stacks.items()}
    return WeightMap(WEIGHTS.model, blocks=WEIGHTS.blocks, block={**WEIGHTS.block, **either})


QWEN3_MOE = Architecture(
    entry_class=Qwen3MoeForCausalLM,
    config=Qwen3MoeConfig,
    weights=weights,
    model_type="qwen3_moe",
    examples=examples.QWEN3_MOE,
)

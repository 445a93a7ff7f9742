"""Qwen3: Qwen2 without its biases, and with each query and key head normed."""

from archzoo import Architecture
from archzoo.layers import Attention, RMSNorm, Rotary
from archzoo_qwen.qwen2 import TINY, WEIGHTS, Qwen2Config, Qwen2ForCausalLM


class Qwen3Config(Qwen2Config):
    head_dim: int = 128
    attention_bias: bool = False


class Qwen3ForCausalLM(Qwen2ForCausalLM):
    @staticmethod
    def attention(c: Qwen3Config, i: int) -> Attention:  # type: ignore[override]
        return Attention(
            c.hidden_size,
            c.num_attention_heads,
            kv_heads=c.num_key_value_heads,
            head_dim=c.head_dim,
            bias=c.attention_bias,
            qk_norm=RMSNorm.per_head(c.rms_norm_eps),
            rotary=Rotary(c.rope),
            window=c.window(i),
        )


QWEN3 = Architecture(
    entry_class=Qwen3ForCausalLM,
    config=Qwen3Config,
    weights=WEIGHTS,
    model_type="qwen3",
    examples=[
        TINY | {"head_dim": 32},
        TINY | {"head_dim": 16, "attention_bias": True, "use_sliding_window": True},
    ],
)

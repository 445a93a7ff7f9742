"""Qwen3: Qwen2 without its biases, and with per-head QK-norm."""

from archzoo import Architecture
from archzoo.layers import Attention, RMSNorm, Rotary
from archzoo_qwen import examples
from archzoo_qwen.qwen2 import WEIGHTS, Qwen2Config, Qwen2ForCausalLM


class Qwen3Config(Qwen2Config):
    head_dim: int = 128
    attention_bias: bool = False

    def attention(self, i: int) -> Attention:
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            bias=self.attention_bias,
            qk_norm=RMSNorm.per_head(self.rms_norm_eps),
            rotary=Rotary(self.rope),
            window=self.window(i) if self.use_sliding_window else None,
        )


class Qwen3ForCausalLM(Qwen2ForCausalLM):
    pass


QWEN3 = Architecture(
    entry_class=Qwen3ForCausalLM,
    config=Qwen3Config,
    weights=WEIGHTS,
    model_type="qwen3",
    examples=examples.QWEN3,
)

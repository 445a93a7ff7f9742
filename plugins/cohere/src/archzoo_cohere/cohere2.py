"""Cohere2 (Command R7B, Command A): a sliding window on most layers, and RoPE only on those."""

from typing import Literal

from pydantic import PositiveInt

from archzoo import Architecture, WindowedConfig, key
from archzoo.layers import Attention, RopeSpec, Rotary
from archzoo_cohere import examples
from archzoo_cohere.cohere import WEIGHTS, CohereConfig, CohereForCausalLM


class Cohere2Config(CohereConfig, WindowedConfig):
    sliding_window_pattern: PositiveInt = key(
        4, "sliding_window_pattern", "_sliding_window_pattern"
    )
    use_qk_norm: Literal[False] | None = False
    rope: RopeSpec = RopeSpec(interleaved=True)

    def slides(self, i: int) -> bool:
        return (i + 1) % self.sliding_window_pattern != 0

    def has_rope(self, i: int) -> bool:
        return self.window(i) is not None

    def attention(self, i: int) -> Attention:
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            bias=self.attention_bias,
            rotary=Rotary(self.rope) if self.has_rope(i) else None,
            window=self.window(i),
        )


class Cohere2ForCausalLM(CohereForCausalLM):
    pass


COHERE2 = Architecture(
    entry_class=Cohere2ForCausalLM,
    config=Cohere2Config,
    weights=WEIGHTS,
    model_type="cohere2",
    examples=examples.COHERE2,
)

"""SmolLM3: Llama with no RoPE on some layers (NoPE), which may have a sliding window instead."""

from typing import Self

from pydantic import PositiveInt, model_validator

from archzoo import Architecture, WindowedConfig
from archzoo.layers import Attention, RopeSpec, Rotary
from archzoo_llama import examples
from archzoo_llama.llama import WEIGHTS, LlamaConfig, LlamaForCausalLM


class SmolLM3Config(LlamaConfig, WindowedConfig):
    vocab_size: int = 128256
    hidden_size: int = 2048
    num_hidden_layers: int = 36
    num_attention_heads: int = 16
    num_key_value_heads: int | None = 4
    max_position_embeddings: int = 32768
    tie_word_embeddings: bool = True
    use_sliding_window: bool = False
    sliding_window: int | None = None
    no_rope_layers: list[bool] | None = None  # despite the name, true where a layer has RoPE
    no_rope_layer_interval: PositiveInt = 4
    rope: RopeSpec = RopeSpec(theta=2_000_000)

    def has_rope(self, i: int) -> bool:
        if self.no_rope_layers is not None:
            return self.no_rope_layers[i]
        return (i + 1) % self.no_rope_layer_interval != 0

    def slides(self, i: int) -> bool:
        return self.use_sliding_window and not self.has_rope(i)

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

    @model_validator(mode="after")
    def _check_no_rope_layers(self) -> Self:
        if self.no_rope_layers is not None and len(self.no_rope_layers) < self.num_hidden_layers:
            raise ValueError("no_rope_layers needs an entry for each of num_hidden_layers")
        return self


class SmolLM3ForCausalLM(LlamaForCausalLM):
    pass


SMOLLM3 = Architecture(
    entry_class=SmolLM3ForCausalLM,
    config=SmolLM3Config,
    weights=WEIGHTS,
    model_type="smollm3",
    examples=examples.SMOLLM3,
)

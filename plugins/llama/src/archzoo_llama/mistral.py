"""Mistral: Llama with a sliding window, on every layer or (Ministral) on those listed."""

from typing import Literal

from archzoo import Architecture, WindowedConfig
from archzoo.layers import Attention, Rotary
from archzoo_llama import examples
from archzoo_llama.llama import WEIGHTS, LlamaConfig, LlamaForCausalLM


class MistralConfig(LlamaConfig, WindowedConfig):
    intermediate_size: int = 14336
    num_key_value_heads: int | None = 8
    max_position_embeddings: int = 131072
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False

    def attention(self, i: int) -> Attention:
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            rotary=Rotary(self.rope),
            window=self.window(i),
        )


class MistralForCausalLM(LlamaForCausalLM):
    pass


MISTRAL = Architecture(
    entry_class=MistralForCausalLM,
    config=MistralConfig,
    weights=WEIGHTS,
    model_type="mistral",
    model_types=["ministral"],
    class_names=["MinistralForCausalLM"],
    examples=examples.MISTRAL,
    reference="archzoo_llama.references:native",
)

"""Seed-OSS: Llama with one switch for the biases of q, k and v, and another for that of o."""

from archzoo import Architecture
from archzoo.layers import Attention, Rotary
from archzoo_llama.llama import WEIGHTS, LlamaConfig, LlamaForCausalLM
from archzoo_seed import examples


class SeedOssConfig(LlamaConfig):
    vocab_size: int = 155136
    intermediate_size: int = 27648
    num_hidden_layers: int = 64
    num_attention_heads: int = 80
    num_key_value_heads: int | None = 8
    head_dim: int | None = 128
    max_position_embeddings: int = 524288
    attention_bias: bool = True
    attention_out_bias: bool = False

    def attention(self, i: int) -> Attention:
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            bias=self.attention_bias,
            out_bias=self.attention_out_bias,
            rotary=Rotary(self.rope),
        )


class SeedOssForCausalLM(LlamaForCausalLM):
    pass


SEED_OSS = Architecture(
    entry_class=SeedOssForCausalLM,
    config=SeedOssConfig,
    weights=WEIGHTS,
    model_type="seed_oss",
    examples=examples.SEED_OSS,
)

"""Helium: Llama with interleaved RoPE, and never a bias on attention's output."""

from archzoo import Architecture
from archzoo.layers import Attention, RopeSpec, Rotary
from archzoo_helium import examples
from archzoo_llama.llama import WEIGHTS, LlamaConfig, LlamaForCausalLM


class HeliumConfig(LlamaConfig):
    vocab_size: int = 48000
    hidden_size: int = 2560
    intermediate_size: int = 7040
    num_hidden_layers: int = 24
    num_attention_heads: int = 20
    num_key_value_heads: int = 20
    head_dim: int = 128
    max_position_embeddings: int = 4096
    rms_norm_eps: float = 1e-8
    rope: RopeSpec = RopeSpec(theta=1e5, interleaved=True)

    def attention(self, i: int) -> Attention:
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            bias=self.attention_bias,
            out_bias=False,
            rotary=Rotary(self.rope),
        )


class HeliumForCausalLM(LlamaForCausalLM):
    pass


HELIUM = Architecture(
    entry_class=HeliumForCausalLM,
    config=HeliumConfig,
    weights=WEIGHTS,
    model_type="helium",
    examples=examples.HELIUM,
)

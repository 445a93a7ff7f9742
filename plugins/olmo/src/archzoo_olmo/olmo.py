"""OLMo: Llama with LayerNorms that have no parameters, and a clip on q, k and v."""

from typing import Literal

from archzoo import Architecture, Module
from archzoo.layers import Attention, Rotary
from archzoo_llama.gainless import GainlessLayerNorm
from archzoo_llama.llama import WEIGHTS, LlamaConfig, LlamaForCausalLM
from archzoo_olmo import examples


class OlmoConfig(LlamaConfig):
    vocab_size: int = 50304
    clip_qkv: float | None = None
    mlp_bias: Literal[False] = False

    def attention(self, i: int) -> Attention:
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            bias=self.attention_bias,
            clip=self.clip_qkv,
            rotary=Rotary(self.rope),
        )

    def norm(self) -> Module:
        return GainlessLayerNorm(self.hidden_size, 1e-5)


class OlmoForCausalLM(LlamaForCausalLM):
    pass


OLMO = Architecture(
    entry_class=OlmoForCausalLM,
    config=OlmoConfig,
    weights=WEIGHTS,
    model_type="olmo",
    examples=examples.OLMO,
)

"""InternLM3: Llama with one switch for the biases of q, k and v, and one for all others."""

from archzoo import Architecture, key
from archzoo.layers import Attention, Rotary
from archzoo_llama import examples
from archzoo_llama.llama import WEIGHTS, LlamaConfig, LlamaForCausalLM


class InternLM3Config(LlamaConfig):
    vocab_size: int = 128512
    intermediate_size: int = 10240
    num_hidden_layers: int = 48
    num_key_value_heads: int | None = 2
    head_dim: int | None = 128
    max_position_embeddings: int = 32768
    attention_bias: bool = key(False, "qkv_bias")
    mlp_bias: bool = key(False, "bias")
    rms_norm_eps: float = 1e-5

    def attention(self, i: int) -> Attention:
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            bias=self.attention_bias,
            out_bias=self.mlp_bias,
            rotary=Rotary(self.rope),
        )


class InternLM3ForCausalLM(LlamaForCausalLM):
    pass


INTERNLM3 = Architecture(
    entry_class=InternLM3ForCausalLM,
    config=InternLM3Config,
    weights=WEIGHTS,
    model_type="internlm3",
    class_names=["LlamaForCausalLM"],
    examples=examples.INTERNLM3,
)

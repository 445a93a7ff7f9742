"""ERNIE 4.5: Llama with interleaved RoPE, and one switch for every bias in a block."""

from archzoo import Architecture, key
from archzoo.layers import RopeSpec
from archzoo_ernie import examples
from archzoo_llama.llama import WEIGHTS, LlamaConfig, LlamaForCausalLM


class Ernie4_5Config(LlamaConfig):
    vocab_size: int = 103424
    hidden_size: int = 1024
    intermediate_size: int = 3072
    num_hidden_layers: int = 18
    num_attention_heads: int = 16
    num_key_value_heads: int | None = 2
    head_dim: int | None = 128
    max_position_embeddings: int = 131072
    attention_bias: bool = key(False, "use_bias")
    mlp_bias: bool = key(False, "use_bias")
    rms_norm_eps: float = 1e-5
    tie_word_embeddings: bool = True
    rope: RopeSpec = RopeSpec(theta=5e5, interleaved=True)


class Ernie4_5ForCausalLM(LlamaForCausalLM):
    pass


ERNIE4_5 = Architecture(
    entry_class=Ernie4_5ForCausalLM,
    config=Ernie4_5Config,
    weights=WEIGHTS,
    model_type="ernie4_5",
    examples=examples.ERNIE4_5,
    class_names=["Ernie4_5_ForCausalLM"],
)

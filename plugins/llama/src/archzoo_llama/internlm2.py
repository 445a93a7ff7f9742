"""InternLM2: Llama under other names, with q, k and v fused by KV group."""

from typing import Literal

from archzoo import Architecture, Stored, WeightMap, key
from archzoo_llama import examples
from archzoo_llama.llama import LlamaConfig, LlamaForCausalLM


class InternLM2Config(LlamaConfig):
    vocab_size: int = 103168
    attention_bias: bool = key(True, "bias")
    mlp_bias: Literal[False] = False


class InternLM2ForCausalLM(LlamaForCausalLM):
    pass


def weights(c: InternLM2Config) -> WeightMap:
    groups = c.num_key_value_heads or c.num_attention_heads
    return WeightMap(
        {"embed": "model.tok_embeddings", "norm": "model.norm", "head": "output"},
        blocks="model.layers.{i}",
        block={
            "attn_norm": "attention_norm",
            "attn.{q,k,v}": Stored("attention.wqkv", groups=groups),
            "attn.o": "attention.wo",
            "mlp_norm": "ffn_norm",
            "mlp.{gate,up,down}": "feed_forward.{w1,w3,w2}",
        },
    )


INTERNLM2 = Architecture(
    entry_class=InternLM2ForCausalLM,
    config=InternLM2Config,
    weights=weights,
    model_type="internlm2",
    examples=examples.INTERNLM2,
    reference="archzoo_llama.references:internlm2",
)

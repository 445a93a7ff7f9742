"""Orion: Llama's blocks with LayerNorms."""

from typing import Literal

from archzoo import Architecture, CausalLM, Config, Module, Stream, WeightMap
from archzoo.layers import Attention, Embedding, GatedMLP, Head, LayerNorm, RopeSpec, Rotary


class OrionConfig(Config):
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    hidden_act: str = "silu"
    attention_bias: Literal[False] = False
    max_position_embeddings: int = 4096
    rms_norm_eps: float = 1e-5  # despite the name, a LayerNorm's
    tie_word_embeddings: bool = False
    rope: RopeSpec = RopeSpec()


class OrionBlock(Module):
    def __init__(self, c: OrionConfig) -> None:
        super().__init__()
        d, heads = c.hidden_size, c.num_attention_heads
        self.attn_norm = LayerNorm(d, c.rms_norm_eps)
        self.attn = Attention(d, heads, kv_heads=c.num_key_value_heads, rotary=Rotary(c.rope))
        self.mlp_norm = LayerNorm(d, c.rms_norm_eps)
        self.mlp = GatedMLP(d, c.intermediate_size, act=c.hidden_act)

    def forward(self, h: Stream) -> Stream:
        h = h + self.attn(self.attn_norm(h))
        return h + self.mlp(self.mlp_norm(h))


class OrionForCausalLM(CausalLM):
    def __init__(self, c: OrionConfig) -> None:
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size),
            blocks=[OrionBlock(c) for _ in range(c.num_hidden_layers)],
            norm=LayerNorm(c.hidden_size, c.rms_norm_eps),
            head=Head(c.hidden_size, c.vocab_size, tied=c.tie_word_embeddings),
        )


WEIGHTS = WeightMap(
    {"embed": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"},
    blocks="model.layers.{i}",
    block={
        "attn_norm": "input_layernorm",
        "attn.{q,k,v,o}": "self_attn.{}_proj",
        "mlp_norm": "post_attention_layernorm",
        "mlp.{gate,up,down}": "mlp.{}_proj",
    },
)

TINY = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rope_theta": 100.0,
}

ARCHITECTURE = Architecture(
    entry_class=OrionForCausalLM,
    config=OrionConfig,
    weights=WEIGHTS,
    model_type="orion",
    examples=[TINY],
    reference="archzoo_orion.references:twin",
)

"""Gemma: Llama's blocks with norm weights of 1 + w, and a scaled embedding tied to the head."""

from typing import Literal

from archzoo import Architecture, CausalLM, Config, Module, Stream, WeightMap
from archzoo.layers import Attention, Embedding, GatedMLP, Head, RMSNorm, RopeSpec, Rotary
from archzoo_gemma import examples


class GemmaConfig(Config):
    vocab_size: int = 256000
    hidden_size: int = 3072
    intermediate_size: int = 24576
    num_hidden_layers: int = 28
    num_attention_heads: int = 16
    num_key_value_heads: int = 16
    head_dim: int = 256
    hidden_act: str = "gelu_pytorch_tanh"
    max_position_embeddings: int = 8192
    attention_bias: bool = False
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = True
    use_bidirectional_attention: Literal[False] | None = None
    rope: RopeSpec = RopeSpec()


class GemmaBlock(Module):
    def __init__(self, c: GemmaConfig) -> None:
        super().__init__()
        # The first releases say "gelu" and mean its tanh form.
        act = "gelu_pytorch_tanh" if c.hidden_act == "gelu" else c.hidden_act
        self.attn_norm = RMSNorm(c.hidden_size, c.rms_norm_eps, offset=1)
        self.attn = Attention(
            c.hidden_size,
            c.num_attention_heads,
            kv_heads=c.num_key_value_heads,
            head_dim=c.head_dim,
            bias=c.attention_bias,
            rotary=Rotary(c.rope),
        )
        self.mlp_norm = RMSNorm(c.hidden_size, c.rms_norm_eps, offset=1)
        self.mlp = GatedMLP(c.hidden_size, c.intermediate_size, act=act)

    def forward(self, h: Stream) -> Stream:
        h = h + self.attn(self.attn_norm(h))
        return h + self.mlp(self.mlp_norm(h))


class GemmaForCausalLM(CausalLM):
    def __init__(self, c: GemmaConfig) -> None:
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size, scale=c.hidden_size**0.5),
            blocks=[GemmaBlock(c) for _ in range(c.num_hidden_layers)],
            norm=RMSNorm(c.hidden_size, c.rms_norm_eps, offset=1),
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

GEMMA = Architecture(
    entry_class=GemmaForCausalLM,
    config=GemmaConfig,
    weights=WEIGHTS,
    model_type="gemma",
    examples=examples.GEMMA,
    reference="archzoo_gemma.references:native",
)

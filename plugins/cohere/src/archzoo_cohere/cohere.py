"""Cohere (Command R): parallel attention and MLP, from one LayerNorm."""

from collections.abc import Callable
from typing import Any

from archzoo import Architecture, CausalLM, Config, Module, Stream, WeightMap
from archzoo.layers import Attention, Embedding, GatedMLP, Head, LayerNorm, RopeSpec, Rotary
from archzoo_cohere import examples


class CohereConfig(Config):
    vocab_size: int = 256000
    hidden_size: int = 8192
    intermediate_size: int = 22528
    num_hidden_layers: int = 40
    num_attention_heads: int = 64
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    hidden_act: str = "silu"
    max_position_embeddings: int = 8192
    attention_bias: bool = False
    use_qk_norm: bool | None = False
    layer_norm_eps: float = 1e-5
    logit_scale: float = 0.0625
    tie_word_embeddings: bool = True
    rope: RopeSpec = RopeSpec(theta=500_000, interleaved=True)

    def attention(self, i: int) -> Attention:
        qk_norm = LayerNorm.per_head(self.layer_norm_eps, bias=False, shared=False)
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            bias=self.attention_bias,
            qk_norm=qk_norm if self.use_qk_norm else None,
            rotary=Rotary(self.rope),
        )

    def norm(self) -> Module:
        return LayerNorm(self.hidden_size, self.layer_norm_eps, bias=False)


class CohereBlock(Module):
    def __init__(self, c: CohereConfig, i: int) -> None:
        super().__init__()
        self.norm = c.norm()
        self.attn = c.attention(i)
        self.mlp = GatedMLP(c.hidden_size, c.intermediate_size, act=c.hidden_act)

    def forward(self, h: Stream) -> Stream:
        x = self.norm(h)
        return h + self.attn(x) + self.mlp(x)


class CohereForCausalLM(CausalLM):
    def __init__(self, c: CohereConfig, block: Callable[[Any, int], Module] = CohereBlock) -> None:
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size),
            blocks=[block(c, i) for i in range(c.num_hidden_layers)],
            norm=c.norm(),
            head=Head(c.hidden_size, c.vocab_size, tied=c.tie_word_embeddings, scale=c.logit_scale),
        )


WEIGHTS = WeightMap(
    {"embed": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"},
    blocks="model.layers.{i}",
    block={
        "norm": "input_layernorm",
        "attn.{q,k,v,o}": "self_attn.{}_proj",
        "attn.{q,k}_norm": "self_attn.{}_norm",
        "mlp.{gate,up,down}": "mlp.{}_proj",
    },
)

COHERE = Architecture(
    entry_class=CohereForCausalLM,
    config=CohereConfig,
    weights=WEIGHTS,
    model_type="cohere",
    examples=examples.COHERE,
)

"""Falcon: multi-query or grouped attention beside the MLP, from one LayerNorm or from two."""

from typing import Literal

from pydantic import PositiveInt

from archzoo import Architecture, CausalLM, Config, Module, Stored, Stream, WeightMap, key
from archzoo.layers import MLP, Attention, Embedding, Head, LayerNorm, RopeSpec, Rotary
from archzoo_falcon import examples
from archzoo_falcon.alibi import AlibiAttention


class FalconConfig(Config):
    vocab_size: int = 65024
    hidden_size: int = key(4544, "n_embed")
    ffn_hidden_size: int | None = None
    num_hidden_layers: int = 32
    num_attention_heads: PositiveInt = 71
    num_kv_heads: PositiveInt | None = None
    multi_query: bool | None = True
    new_decoder_architecture: bool | None = False
    parallel_attn: bool | None = True
    num_ln_in_parallel_attn: Literal[1, 2] | None = None
    bias: bool | None = False
    alibi: bool | None = False
    activation: str = "gelu"
    layer_norm_epsilon: float = 1e-5
    tie_word_embeddings: bool = True
    rope: RopeSpec = RopeSpec()

    def kv_heads(self) -> int:
        if self.new_decoder_architecture:
            return self.num_kv_heads or self.num_attention_heads
        return 1 if self.multi_query else self.num_attention_heads

    def attention(self) -> Module:
        d, heads, bias = self.hidden_size, self.num_attention_heads, bool(self.bias)
        if self.alibi:
            return AlibiAttention(d, heads, self.kv_heads(), bias)
        return Attention(d, heads, kv_heads=self.kv_heads(), bias=bias, rotary=Rotary(self.rope))

    def has_two_parallel_norms(self) -> bool:
        return bool(self.new_decoder_architecture) and self.num_ln_in_parallel_attn != 1


class FalconBlock(Module):
    def __init__(self, c: FalconConfig) -> None:
        super().__init__()
        d, bias, eps = c.hidden_size, bool(c.bias), c.layer_norm_epsilon
        self.parallel = bool(c.parallel_attn)
        self.attn_norm = LayerNorm(d, eps)
        self.attn = c.attention()
        shares_norm = self.parallel and not c.has_two_parallel_norms()
        self.mlp_norm = None if shares_norm else LayerNorm(d, eps)
        self.mlp = MLP(d, c.ffn_hidden_size or 4 * d, act=c.activation, bias=bias)

    def forward(self, h: Stream) -> Stream:
        x = self.attn_norm(h)
        attended = h + self.attn(x)
        if self.mlp_norm is not None:
            x = self.mlp_norm(h if self.parallel else attended)
        return attended + self.mlp(x)


class FalconForCausalLM(CausalLM):
    def __init__(self, c: FalconConfig) -> None:
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size),
            blocks=[FalconBlock(c) for _ in range(c.num_hidden_layers)],
            norm=LayerNorm(c.hidden_size, c.layer_norm_epsilon),
            head=Head(c.hidden_size, c.vocab_size, tied=c.tie_word_embeddings),
        )


def weights(c: FalconConfig) -> WeightMap:
    norms = "ln_{}" if c.has_two_parallel_norms() else "{input,post_attention}_layernorm"
    return WeightMap(
        {"embed": "transformer.word_embeddings", "norm": "transformer.ln_f", "head": "lm_head"},
        blocks="transformer.h.{i}",
        block={
            "{attn,mlp}_norm": norms,
            "attn.{q,k,v}": Stored("self_attention.query_key_value", groups=c.kv_heads()),
            "attn.o": "self_attention.dense",
            "mlp.{up,down}": "mlp.dense_{h_to_4h,4h_to_h}",
        },
    )


FALCON = Architecture(
    entry_class=FalconForCausalLM,
    config=FalconConfig,
    weights=weights,
    model_type="falcon",
    examples=examples.FALCON,
)

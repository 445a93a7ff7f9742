"""LFM2: a gated short convolution in most blocks, and attention in the rest."""

from typing import Literal, Self

from pydantic import PositiveInt, model_validator

from archzoo import Architecture, CausalLM, Config, Module, Stream, WeightMap, key
from archzoo.layers import (
    Attention,
    CausalConv,
    ColumnLinear,
    Embedding,
    GatedMLP,
    Head,
    RMSNorm,
    RopeSpec,
    Rotary,
    RowLinear,
)
from archzoo_lfm2 import examples


class Lfm2Config(Config):
    vocab_size: int = 65536
    hidden_size: int = 2560
    intermediate_size: int = key(12288, "block_ff_dim")
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int = 8
    head_dim: int | None = None
    max_position_embeddings: int = 128000
    norm_eps: float = 1e-5
    tie_word_embeddings: bool = key(True, "tie_embedding")
    conv_bias: bool = False
    conv_L_cache: int = 3
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: float | None = 1.0
    block_multiple_of: PositiveInt = 256
    full_attn_idxs: list[int] | None = None
    layer_types: list[Literal["full_attention", "conv"]] | None = None
    rope: RopeSpec = RopeSpec(theta=1e6)

    def has_attention(self, i: int) -> bool:
        if self.layer_types is not None:
            return self.layer_types[i] == "full_attention"
        return self.full_attn_idxs is None or i in self.full_attn_idxs

    def mlp_width(self) -> int:
        if not self.block_auto_adjust_ff_dim:
            return self.intermediate_size
        width, step = 2 * self.intermediate_size // 3, self.block_multiple_of
        if self.block_ffn_dim_multiplier is None:
            return width
        return -(-int(self.block_ffn_dim_multiplier * width) // step) * step

    @model_validator(mode="after")
    def _check_layer_types(self) -> Self:
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError(f"layer_types must have {self.num_hidden_layers} entries")
        return self


class ShortConv(Module):
    def __init__(self, c: Lfm2Config) -> None:
        super().__init__()
        d, bias = c.hidden_size, c.conv_bias
        self.bcx = ColumnLinear(d, {"b": d, "c": d, "x": d}, bias=bias)
        self.conv = CausalConv(d, c.conv_L_cache, bias=bias, gated=True)
        self.out = RowLinear(d, d, bias=bias)

    def forward(self, x: Stream) -> Stream:
        return self.out(self.conv(self.bcx(x)))


def attention(c: Lfm2Config) -> Attention:
    return Attention(
        c.hidden_size,
        c.num_attention_heads,
        kv_heads=c.num_key_value_heads,
        head_dim=c.head_dim,
        qk_norm=RMSNorm.per_head(c.norm_eps),
        rotary=Rotary(c.rope),
    )


class Lfm2Block(Module):
    def __init__(self, c: Lfm2Config, i: int) -> None:
        super().__init__()
        self.mixer_norm = RMSNorm(c.hidden_size, c.norm_eps)
        self.mixer = attention(c) if c.has_attention(i) else ShortConv(c)
        self.mlp_norm = RMSNorm(c.hidden_size, c.norm_eps)
        self.mlp = GatedMLP(c.hidden_size, c.mlp_width())

    def forward(self, h: Stream) -> Stream:
        h = h + self.mixer(self.mixer_norm(h))
        return h + self.mlp(self.mlp_norm(h))


class Lfm2ForCausalLM(CausalLM):
    def __init__(self, c: Lfm2Config) -> None:
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size),
            blocks=[Lfm2Block(c, i) for i in range(c.num_hidden_layers)],
            norm=RMSNorm(c.hidden_size, c.norm_eps),
            head=Head(c.hidden_size, c.vocab_size, tied=c.tie_word_embeddings),
        )


WEIGHTS = WeightMap(
    {"embed": "model.embed_tokens", "norm": "model.embedding_norm", "head": "lm_head"},
    blocks="model.layers.{i}",
    block={
        "mixer_norm": "operator_norm",
        "mixer.{q,k,v,o}": "self_attn.{q,k,v,out}_proj",
        "mixer.{q,k}_norm": "self_attn.{}_layernorm",
        "mixer.{b,c,x}": "conv.in_proj",
        "mixer.{conv,out}": "conv.{conv,out_proj}",
        "mlp_norm": "ffn_norm",
        "mlp.{gate,up,down}": "feed_forward.{w1,w3,w2}",
    },
)

LFM2 = Architecture(
    entry_class=Lfm2ForCausalLM,
    config=Lfm2Config,
    weights=WEIGHTS,
    model_type="lfm2",
    examples=examples.LFM2,
)

"""LFM2: a gated short convolution in most blocks, and attention in the rest."""

from collections.abc import Callable
from typing import Any, Literal

from pydantic import PositiveInt

from archzoo import Architecture, ByLayer, CausalLM, Config, Module, Stream, WeightMap, key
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
    layer_types: ByLayer[Literal["full_attention", "conv"]] = None
    rope: RopeSpec = RopeSpec(theta=1e6)

    def has_attention(self, i: int) -> bool:
        if self.layer_types is not None:
            return self.layer_types[i] != "conv"
        return self.full_attn_idxs is None or i in self.full_attn_idxs

    def attention(self, i: int) -> Attention:
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            qk_norm=RMSNorm.per_head(self.norm_eps),
            rotary=Rotary(self.rope),
        )

    def mlp_width(self) -> int:
        if not self.block_auto_adjust_ff_dim:
            return self.intermediate_size
        width, step = 2 * self.intermediate_size // 3, self.block_multiple_of
        if self.block_ffn_dim_multiplier is None:
            return width
        return -(-int(self.block_ffn_dim_multiplier * width) // step) * step

    def mlp(self, i: int) -> Module:
        return GatedMLP(self.hidden_size, self.mlp_width())


class ShortConv(Module):
    def __init__(self, c: Lfm2Config) -> None:
        super().__init__()
        d, bias = c.hidden_size, c.conv_bias
        self.bcx = ColumnLinear(d, {"b": d, "c": d, "x": d}, bias=bias)
        self.conv = CausalConv(d, c.conv_L_cache, bias=bias, gated=True)
        self.out = RowLinear(d, d, bias=bias)

    def forward(self, x: Stream) -> Stream:
        return self.out(self.conv(self.bcx(x)))


class Lfm2Block(Module):
    def __init__(self, c: Lfm2Config, i: int) -> None:
        super().__init__()
        self.mixer_norm = RMSNorm(c.hidden_size, c.norm_eps)
        self.mixer = c.attention(i) if c.has_attention(i) else ShortConv(c)
        self.mlp_norm = RMSNorm(c.hidden_size, c.norm_eps)
        self.mlp = c.mlp(i)

    def forward(self, h: Stream) -> Stream:
        h = h + self.mixer(self.mixer_norm(h))
        return h + self.mlp(self.mlp_norm(h))


class Lfm2ForCausalLM(CausalLM):
    def __init__(self, c: Lfm2Config, block: Callable[[Any, int], Module] = Lfm2Block) -> None:
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size),
            blocks=[block(c, i) for i in range(c.num_hidden_layers)],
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

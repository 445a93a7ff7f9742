"""RecurrentGemma (Griffin): gated linear recurrences, with windowed attention in some blocks."""

from typing import Literal

import torch
from pydantic import Field, PositiveInt

from archzoo import (
    Architecture,
    CausalLM,
    Config,
    Module,
    Stream,
    Unsupported,
    WeightMap,
    key,
)
from archzoo.layers import (
    Attention,
    CausalConv,
    ColumnLinear,
    Embedding,
    GatedMLP,
    Head,
    Heads,
    RMSNorm,
    RopeSpec,
    Rotary,
    RowLinear,
)
from archzoo_griffin import examples
from archzoo_griffin.rglru import RGLRU


class RecurrentGemmaConfig(Config):
    vocab_size: int = 256000
    hidden_size: int = 2560
    intermediate_size: int = 7680
    num_hidden_layers: int = 26
    block_types: list[Literal["recurrent", "attention"]] = Field(
        ["recurrent", "recurrent", "attention"], min_length=1
    )
    num_attention_heads: PositiveInt = 10
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    attention_bias: bool = False
    attention_window_size: int = key(2048, "sliding_window")
    lru_width: int | None = None
    conv1d_width: int = 4
    hidden_activation: str = "gelu_pytorch_tanh"
    logits_soft_cap: float = 30.0
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = True
    rope: RopeSpec = RopeSpec(partial=0.5)

    def mixer(self, i: int) -> Module:
        if self.block_types[i % len(self.block_types)] == "recurrent":
            return Recurrence(self)
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            bias=self.attention_bias,
            out_bias=True,
            rotary=Rotary(self.rope),
            window=self.attention_window_size,
        )


class Recurrence(Module):
    def __init__(self, c: RecurrentGemmaConfig) -> None:
        super().__init__()
        d, width = c.hidden_size, c.lru_width or c.hidden_size
        if width % c.num_attention_heads:
            raise Unsupported("lru_width must be a multiple of num_attention_heads")
        heads = Heads(c.num_attention_heads, width // c.num_attention_heads)
        self.x = ColumnLinear(d, width, bias=True)
        self.y = ColumnLinear(d, width, bias=True, act=c.hidden_activation)
        self.conv = CausalConv(width, c.conv1d_width, bias=True)
        self.lru = RGLRU(heads)
        self.out = RowLinear(width, d, bias=True)

    def forward(self, h: Stream) -> Stream:
        x, first = self.conv(self.x(h)), h.like(h.positions[:, None] == 0)
        return self.out(self.lru(x, first) * self.y(h))


class RecurrentGemmaBlock(Module):
    def __init__(self, c: RecurrentGemmaConfig, i: int) -> None:
        super().__init__()
        d = c.hidden_size
        self.mixer_norm = RMSNorm(d, c.rms_norm_eps, offset=1)
        self.mixer = c.mixer(i)
        self.mlp_norm = RMSNorm(d, c.rms_norm_eps, offset=1)
        self.mlp = GatedMLP(d, c.intermediate_size // 2, act=c.hidden_activation, bias=True)

    def forward(self, h: Stream) -> Stream:
        h = h + self.mixer(self.mixer_norm(h))
        return h + self.mlp(self.mlp_norm(h))


class RecurrentGemmaForCausalLM(CausalLM):
    def __init__(self, c: RecurrentGemmaConfig) -> None:
        d = c.hidden_size
        scale = torch.tensor(abs(d) ** 0.5, dtype=torch.bfloat16).item()  # in any dtype
        super().__init__(
            embed=Embedding(c.vocab_size, d, scale=scale),
            blocks=[RecurrentGemmaBlock(c, i) for i in range(c.num_hidden_layers)],
            norm=RMSNorm(d, c.rms_norm_eps, offset=1),
            head=Head(d, c.vocab_size, tied=c.tie_word_embeddings, soft_cap=c.logits_soft_cap),
        )


WEIGHTS = WeightMap(
    {"embed": "model.embed_tokens", "norm": "model.final_norm", "head": "lm_head"},
    blocks="model.layers.{i}",
    block={
        "{mixer,mlp}_norm": "{temporal,channel}_pre_norm",
        "mixer.{q,k,v,o}": "temporal_block.{}_proj",
        "mixer.{x,y,out}": "temporal_block.linear_{}",
        "mixer.conv": "temporal_block.conv_1d",
        "mixer.lru": "temporal_block.rg_lru",
        "mlp.{gate,up,down}": "mlp_block.{}_proj",
    },
)

RECURRENT_GEMMA = Architecture(
    entry_class=RecurrentGemmaForCausalLM,
    config=RecurrentGemmaConfig,
    weights=WEIGHTS,
    model_type="recurrent_gemma",
    examples=examples.RECURRENT_GEMMA,
)

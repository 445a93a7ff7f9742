"""Doge: a token's values set a bias on its key, and the residual stream has learned gains."""

from typing import Literal

import torch
from pydantic import PositiveInt
from torch import nn

from archzoo import Architecture, Module, Stream, Unsupported, WeightMap
from archzoo.layers import (
    ColumnLinear,
    Heads,
    PagedAttention,
    RMSNorm,
    Rotary,
    RotaryTable,
    RowLinear,
    Scoring,
)
from archzoo_deepseek.indexer import Rotate
from archzoo_doge import examples
from archzoo_doge.layers import PADDING, FoldBias, HighestBiases, KeyBias
from archzoo_llama import llama


class DogeConfig(llama.LlamaConfig):
    vocab_size: int = 32768
    hidden_size: int = 1024
    intermediate_size: int = 2048
    num_attention_heads: PositiveInt = 8
    sliding_window: int | None = None
    keep_window_size: PositiveInt = 2048
    is_moe: Literal[False] = False  # transformers routes a token by the logits of other tokens

    def attention(self, i: int) -> Module:
        return DogeAttention(self)


class DogeAttention(Module):
    def __init__(self, c: DogeConfig) -> None:
        super().__init__()
        d, window, bias = c.hidden_size, c.sliding_window, c.attention_bias
        if window is not None and window > c.keep_window_size:
            raise Unsupported(f"sliding_window={window} is wider than keep_window_size")
        size = c.head_dim or d // c.num_attention_heads
        q = Heads(c.num_attention_heads, size)
        kv = Heads(c.num_key_value_heads or q.count, size)
        parts = {"q": q.width, "k": kv.width, "v": kv.width}
        self.qkv = ColumnLinear(d, parts, bias=bias, heads=[q, kv, kv])
        table = RotaryTable(Rotary(c.rope), size)
        self.rotate_q, self.rotate_k = (
            Rotate(table, size, norm=RMSNorm(size, c.rms_norm_eps), heads=part.count)
            for part in (q, kv)
        )
        self.dt = ColumnLinear(kv.width, kv.count, bias=bias, heads=[Heads(1, kv.count)])
        self.key_bias, self.fold = KeyBias(kv.count), FoldBias(q, kv)
        self.heads = PagedAttention(
            q.count,
            size + PADDING,
            kv_heads=kv.count,
            value_dim=size,
            window=window,
            scoring=Scoring(scale=size**-0.5),
            indexer=HighestBiases(kv.count, c.keep_window_size) if window is None else None,
        )
        self.o = RowLinear(q.width, d, bias=bias)

    def forward(self, x: Stream) -> Stream:
        q, k, v = self.qkv(x).split(*self.qkv.parts.values())
        bias = self.key_bias(self.dt(v))
        qkv = self.fold(self.rotate_q(q), self.rotate_k(k), bias).concat(v)
        return self.o(self.heads.attend(qkv, index=None if self.heads.indexer is None else bias))


class DogeBlock(llama.LlamaBlock):
    def __init__(self, c: DogeConfig, i: int) -> None:
        super().__init__(c, i)
        self.attn_gain, self.mlp_gain = (nn.Parameter(torch.empty(c.hidden_size)) for _ in range(2))

    def forward(self, h: Stream) -> Stream:
        h = h * self.attn_gain + self.attn(self.attn_norm(h))
        return h * self.mlp_gain + self.mlp(self.mlp_norm(h))


class DogeForCausalLM(llama.LlamaForCausalLM):
    def __init__(self, c: DogeConfig) -> None:
        super().__init__(c, DogeBlock)


WEIGHTS = WeightMap(
    llama.WEIGHTS.model,
    blocks=llama.WEIGHTS.blocks,
    block={
        **llama.WEIGHTS.block,
        "attn.rotate_{q,k}.norm": "self_attn.{}_norm",
        "attn.{dt,key_bias.A}": "self_attn.{dt_proj,A}",
        "{attn,mlp}_gain": "{input,post_attention}_residual",
    },
)

DOGE = Architecture(
    entry_class=DogeForCausalLM,
    config=DogeConfig,
    weights=WEIGHTS,
    model_type="doge",
    examples=examples.DOGE,
    reference="archzoo_doge.references:native",
)

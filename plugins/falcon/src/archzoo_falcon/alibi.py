"""Falcon-RW's ALiBi, whose bias is rounded to bfloat16 in any dtype."""

import torch
import torch.nn.functional as F
from torch import Tensor

from archzoo import Module, Stream
from archzoo.layers import ColumnLinear, PagedAttention, RowLinear, Scoring
from archzoo_baichuan.alibi import slopes

_ALIGN = 16


class AlibiAttention(Module):
    """`Scoring` adds the exact `slope * key position`, and longer keys add its rounding error.

    That error reaches one nat within 2,048 tokens. A key holds it for each query head of its group,
    and a query picks out its own with a constant row.
    """

    slopes: Tensor
    picks: Tensor

    def __init__(self, hidden: int, heads: int, kv_heads: int, bias: bool) -> None:
        super().__init__()
        size, group = hidden // heads, heads // kv_heads
        extra, rounded, scale = group + -group % _ALIGN, slopes(heads).bfloat16(), size**-0.5
        self.core = PagedAttention(
            heads,
            size + extra,
            kv_heads=kv_heads,
            value_dim=size,
            scoring=Scoring(scale=scale, slopes=rounded.float() * scale),
        )
        parts = {"q": heads * size, "k": kv_heads * size, "v": kv_heads * size}
        self.qkv = ColumnLinear(hidden, parts, bias=bias)
        self.o = RowLinear(heads * size, hidden, bias=bias)
        picks = torch.eye(group, extra, dtype=torch.bool).repeat(kv_heads, 1)
        self.register_buffer("slopes", rounded.view(kv_heads, group), persistent=False)
        self.register_buffer("picks", picks, persistent=False)

    def forward(self, x: Stream) -> Stream:
        heads = self.qkv(x).tensor().unflatten(1, (-1, self.core.value_dim))
        q, k, v = heads.split([self.core.heads, self.core.kv_heads, self.core.kv_heads], 1)
        positions = x.positions[:, None, None]
        errors = positions.bfloat16() * self.slopes - positions * self.slopes.float()
        errors = F.pad(errors, (0, self.picks.shape[1] - errors.shape[2]))
        q = torch.cat([q, self.picks.expand(len(q), -1, -1)], 2)
        k = torch.cat([k, errors.to(k.dtype)], 2)
        return self.o(self.core(x.like(torch.cat([part.flatten(1) for part in (q, k, v)], 1))))

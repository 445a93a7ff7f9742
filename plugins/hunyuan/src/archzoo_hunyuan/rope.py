"""RoPE before the QK norm. Core's attention has them in the other order."""

from typing import Any

import torch
from torch import Tensor

from archzoo import Op, Stream
from archzoo.layers import Attention, Heads, Rotary, RotaryTable, Sharding


class RotateQK(Op):
    """From [q | k | v] and a `RotaryTable`'s result to the same, with q and k rotated."""

    def __init__(self, heads: int, kv_heads: int, size: int) -> None:
        super().__init__()
        parts = [Heads(heads, size), Heads(kv_heads, size), Heads(kv_heads, size)]
        self.sharding = Sharding(inputs=[parts, [Heads(1, size)]], output=parts)
        self.group = heads // kv_heads

    def rotated_heads(self, qkv: Tensor, table: Tensor) -> int:
        """With more TP ranks than KV heads, a rank has less than a group, and one KV head."""
        heads = qkv.shape[1] // table.shape[1]
        return heads - max(heads // (self.group + 2), 1)

    def reference(self, *tensors: Tensor) -> Tensor:
        qkv, table = tensors
        heads = qkv.float().unflatten(1, (-1, table.shape[1]))
        qk, v = heads.tensor_split([self.rotated_heads(qkv, table)], 1)
        (a, b), (cos, sin) = qk.chunk(2, -1), table[:, None].chunk(2, -1)
        qk = torch.cat([a * cos - b * sin, b * cos + a * sin], -1)
        return torch.cat([qk, v], 1).flatten(1).to(qkv.dtype)

    def kernel(self, qkv: Tensor, table: Tensor) -> Tensor:
        from archzoo_hunyuan.kernels import rotate  # Triton may be absent

        return rotate(qkv, table, self.rotated_heads(qkv, table))


class RotateFirstAttention(Attention):
    def __init__(self, hidden: int, heads: int, rotary: Rotary, **options: Any) -> None:
        super().__init__(hidden, heads, **options)
        self.table = RotaryTable(rotary, self.head_dim)
        self.rotate = RotateQK(heads, self.kv_heads, self.head_dim)

    def forward(self, x: Stream) -> Stream:
        return self.o(self.attend(self.rotate(self.qkv(x), self.table(x))))

"""Compressed convolutional attention (CCA)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from archzoo import Module, Stream
from archzoo.layers import (
    CausalConv,
    ColumnLinear,
    Heads,
    PagedAttention,
    Recurrent,
    Rotary,
    RowLinear,
    StateBatch,
)


class HeadConv(Recurrent):
    """A convolution of two taps within each head. Channels past the heads are delayed by a token.

    The second input is added to the row before each row, which is zeros for the first.
    """

    def __init__(self, heads: Heads, delayed: int) -> None:
        super().__init__((heads.width + delayed,))
        self.weight = nn.Parameter(torch.empty(heads.width, heads.size, 2, device="meta"))
        self.bias = nn.Parameter(torch.empty(heads.width))

    def _mix(self, now: Tensor, before: Tensor, padding: Tensor) -> Tensor:
        width, size, _ = self.weight.shape
        taps = torch.stack([before[:, :width] + padding, now[:, :width]], -1)
        taps, weight = taps.unflatten(1, (-1, size)), self.weight.unflatten(0, (-1, size))
        mixed = torch.einsum("thik,hoik->tho", taps, weight).flatten(1) + self.bias
        return torch.cat([mixed, before[:, width:]], 1)

    def scan(self, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        now, padding, last = tensors
        before = torch.cat([last[None].to(now.dtype), now[:-1]])
        return self._mix(now, before, padding), now[-1].float()

    def kernel(self, now: Tensor, padding: Tensor, pool: Tensor, batch: StateBatch) -> Tensor:
        from archzoo_zaya.kernels import previous_rows  # Triton may be absent

        return self._mix(now, previous_rows(now, pool, batch), padding)


class ConvolvedAttention(Module):
    """q and k are convolved, by channel and then by head, and half of v is the last token's."""

    def __init__(
        self,
        hidden: int,
        heads: int,
        kv_heads: int,
        size: int,
        taps: int,
        rotary: Rotary,
        window: int | None,
    ) -> None:
        super().__init__()
        self.core = PagedAttention(heads, size, kv_heads=kv_heads, rotary=rotary, window=window)
        width, half = (heads + kv_heads) * size, kv_heads * size // 2
        self.qk = ColumnLinear(hidden, {"q": heads * size, "k": kv_heads * size})
        self.current, self.delayed = ColumnLinear(hidden, half), ColumnLinear(hidden, half)
        self.by_channel = CausalConv(width, taps, bias=True, heads=[Heads(1, width)])
        self.by_head = HeadConv(Heads(heads + kv_heads, size), half)
        self.temperature = nn.Parameter(torch.empty(kv_heads))
        self.o = RowLinear(heads * size, hidden)

    def forward(self, x: Stream) -> Stream:
        heads, kv_heads, size = self.core.heads, self.core.kv_heads, self.core.head_dim
        qk = self.qk(x)
        now = x.like(torch.cat([self.by_channel(qk).tensor(), self.delayed(x).tensor()], 1))
        # Before the first token, the first convolution gives its bias.
        padding = x.like((x.positions[:, None] == 0) * self.by_channel.get_parameter("bias"))
        mixed, delayed = self.by_head(now, padding).tensor().tensor_split([qk.shape[1]], 1)
        mixed = mixed.float().unflatten(1, (-1, size))
        q, k = qk.tensor().float().unflatten(1, (-1, size)).split([heads, kv_heads], 1)
        means = (q.unflatten(1, (kv_heads, -1)) + k[:, :, None]) / 2
        both = F.normalize(mixed + torch.cat([means.flatten(1, 2), means.mean(2)], 1), dim=-1)
        q, k = (both * size**0.5).split([heads, kv_heads], 1)
        parts = q, k * self.temperature[:, None], self.current(x).tensor(), delayed
        return self.o(self.core(x.like(torch.cat([part.flatten(1) for part in parts], 1))))

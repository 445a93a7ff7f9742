"""Mistral Large 4's MLA and indexer, with learned RoPE frequencies and learned query scales."""

from typing import Any

import torch
from torch import Tensor, nn

from archzoo import Carry, Module, Op, Stream
from archzoo.layers import (
    ColumnLinear,
    Heads,
    LatentAttention,
    LayerNorm,
    RopeSpec,
    Rotary,
    RotaryTable,
    Sharding,
    TokenCache,
)
from archzoo_deepseek.indexer import LightningIndexer, Rotate

INDEX_EPS = 1e-6


class LearnedRotary(Rotary):
    """Each frequency is multiplied by `exp(alpha)`. All layers share the one module."""

    keep_fp32 = ("alpha",)

    def __init__(self, spec: RopeSpec, width: int) -> None:
        super().__init__(spec.model_copy(update={"interleaved": True}))
        self.alpha = nn.Parameter(torch.empty(width // 2))

    def frequencies(self, positions: Tensor, prompt_lengths: Tensor) -> Tensor:
        return super().frequencies(positions, prompt_lengths) * self.alpha.exp()


class LogScale(Op):
    """Multiplies each head by `scale * log(position + 1) + shift`."""

    def __init__(self, heads: Heads, sharded: bool) -> None:
        super().__init__()
        self.scale, self.shift = (nn.Parameter(torch.empty(heads.count)) for _ in range(2))
        if sharded:
            split = dict.fromkeys(("scale", "shift"), Heads(heads.count))
            self.sharding = Sharding(inputs=[[heads], [Heads(1)]], output=[heads], parameters=split)

    def forward(self, x: Stream, *more: Stream) -> Stream:
        return super().forward(x, x.like(x.positions[:, None].log1p()))

    def reference(self, *tensors: Tensor) -> Tensor:
        x, logs = tensors
        factors = torch.addcmul(self.shift, self.scale, logs)
        return (x.view(len(x), len(self.scale), -1) * factors[..., None]).flatten(1)


class Large4Indexer(Module):
    """DeepSeek's, but its queries come from attention's input, through a norm of their own."""

    chosen: Carry | None
    """Set if the next block reuses the choice."""

    def __init__(self, hidden: int, heads: Heads, top_k: int, table: RotaryTable | None) -> None:
        super().__init__()
        self.q_norm, self.q = LayerNorm(hidden, INDEX_EPS), ColumnLinear(hidden, heads.width)
        self.k, self.k_norm = ColumnLinear(hidden, heads.size), LayerNorm(heads.size, INDEX_EPS)
        self.q_scale, self.weights = LogScale(heads, False), ColumnLinear(hidden, heads.count)
        self.rotate = None if table is None else Rotate(table, heads.size)
        self.keys = TokenCache(heads.size)
        self.choose = LightningIndexer(top_k, heads.count, heads.size)

    def forward(self, x: Stream) -> Stream:
        q, k = self.q_scale(self.q(self.q_norm(x))), self.k_norm(self.k(x))
        if self.rotate is not None:
            q, k = self.rotate(q), self.rotate(k)
        chosen = self.choose(q, self.keys(k), self.weights(x))
        if self.chosen is not None:
            self.chosen.put(chosen)
        return chosen


class Large4Attention(LatentAttention):
    def __init__(self, hidden: int, heads: int, **options: Any) -> None:
        super().__init__(hidden, heads, **options)
        self.q_scale = LogScale(Heads(heads, self.plain_dim + self.rotary_dim), True)
        self.shared: Carry | None = None

    def read_from(self, source: "Large4Attention") -> None:
        """Attend to an earlier layer's latent vectors. This layer caches a copy of them."""
        self.shared = source.shared = source.shared or Carry(source.kv_a.outputs)
        self.kv_norm = source.kv_norm
        self.register_module("kv_a", None)

    def forward(self, x: Stream) -> Stream:  # type: ignore[override]
        if self.kv_a is None:
            kv = self.shared.get(x)
        else:
            kv = self.kv_a(x)
            if self.shared is not None:
                self.shared.put(kv)
        return self.o(self.attend(self.q_scale(self.q(x)), kv, index=[x]))

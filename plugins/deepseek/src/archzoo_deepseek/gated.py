"""MLA with a sigmoid gate on its heads' outputs, for any family that has it."""

from typing import Any

from archzoo import Stream
from archzoo.layers import ColumnLinear, LatentAttention


class GatedLatentAttention(LatentAttention):
    """Also map `g`, which has `gate_dim` outputs for each head: one, or one for each value."""

    def __init__(self, hidden: int, heads: int, *, gate_dim: int, **options: Any) -> None:
        super().__init__(hidden, heads, **options)
        self.g = ColumnLinear(hidden, heads * gate_dim, act="sigmoid")

    def forward(self, x: Stream) -> Stream:  # type: ignore[override]
        return super().forward(x, gate=self.g(x))

"""Attention whose output is gated before its last projection, for any family that has it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from archzoo import Op, Stream
from archzoo.layers import Attention, ColumnLinear, Heads, PagedAttention, Sharding


class GatedAttention(Attention):
    """Each of the heads' outputs is multiplied by the sigmoid of a projection. Map `gate` too."""

    def __init__(self, hidden: int, heads: int, *, gate_bias: bool = False, **options: Any) -> None:
        super().__init__(hidden, heads, **options)
        self.gate = ColumnLinear(hidden, self.o.inputs, bias=gate_bias, act="sigmoid")

    def forward(self, x: Stream) -> Stream:
        gate = self.gate(x)
        return self.o(PagedAttention.forward(self, self.qkv(x)) * gate)


class HeadGate(Op):
    """From the heads' outputs and the gates' logits to `output * function(logit + bias)`."""

    def __init__(
        self, outputs: Heads, gates: Heads, function: Callable[[Tensor], Tensor], bias: bool
    ) -> None:
        super().__init__()
        self.head_dim, self.function = outputs.size, function
        self.bias = nn.Parameter(torch.empty(gates.count)) if bias else None
        split = {"bias": Heads(gates.count)} if bias else {}
        self.sharding = Sharding(inputs=[[outputs], [gates]], output=[outputs], parameters=split)

    def reference(self, *tensors: Tensor) -> Tensor:
        heads = tensors[0].unflatten(1, (-1, self.head_dim))
        logits = tensors[1].unflatten(1, (heads.shape[1], -1))
        if self.bias is not None:
            logits = logits + self.bias[:, None]
        return torch.flatten(heads * self.function(logits), 1)


class HeadGatedAttention(Attention):
    """With one gate for each head, or one bias for each, or another function than the sigmoid.

    Map `gate`, and `gating.bias` if it has one.
    """

    def __init__(
        self,
        hidden: int,
        heads: int,
        *,
        per_head: bool,
        gate_bias: bool = False,
        function: Callable[[Tensor], Tensor] = torch.sigmoid,
        **options: Any,
    ) -> None:
        super().__init__(hidden, heads, **options)
        outputs = Heads(heads, self.head_dim)
        gates = Heads(heads) if per_head else outputs
        self.gate = ColumnLinear(hidden, gates.width, heads=[gates])
        self.gating = HeadGate(outputs, gates, function, gate_bias)

    def forward(self, x: Stream) -> Stream:
        logits = self.gate(x)
        return self.o(self.gating(PagedAttention.forward(self, self.qkv(x)), logits))

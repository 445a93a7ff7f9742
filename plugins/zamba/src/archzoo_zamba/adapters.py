"""The low-rank updates by which each use of a Zamba2 transformer differs from the others."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from archzoo import Module, Op, Stream, Unsupported
from archzoo.layers import ColumnLinear, Heads, RowLinear, Sharding

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
}


class Adapter(Module):
    def __init__(self, inputs: int, rank: int, outputs: int | dict[str, int]) -> None:
        super().__init__()
        self.shrink = ColumnLinear(inputs, rank, heads=[Heads(1, rank)])
        self.expand = ColumnLinear(rank, outputs)

    def forward(self, x: Stream) -> Stream:
        return self.expand(self.shrink(x))


class GatedSum(Op):
    """`act(gate) * up`, of the sum of two streams [gate | up]."""

    def __init__(self, width: int, act: str) -> None:
        super().__init__()
        if act not in _ACTIVATIONS:
            raise Unsupported(f"hidden_act is {act!r}; it can be {', '.join(_ACTIVATIONS)}")
        self.act, each = act, Heads(width)
        self.sharding = Sharding(inputs=[[each, each]] * 2, output=[each])

    def reference(self, *tensors: Tensor) -> Tensor:
        gate, up = (tensors[0] + tensors[1]).chunk(2, 1)
        return _ACTIVATIONS[self.act](gate) * up


class AdaptedMLP(Module):
    """A gated MLP that takes an update to its first projection's output."""

    def __init__(self, hidden: int, width: int, act: str, bias: bool) -> None:
        super().__init__()
        self.gate_up = ColumnLinear(hidden, {"gate": width, "up": width}, bias=bias)
        self.act = GatedSum(width, act)
        self.down = RowLinear(width, hidden, bias=bias)

    def forward(self, x: Stream, update: Stream) -> Stream:
        return self.down(self.act(self.gate_up(x), update))

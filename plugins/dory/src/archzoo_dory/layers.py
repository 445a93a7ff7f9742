"""Layers that keep vectors on the unit sphere, and learn a scale for each channel (nGPT)."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from archzoo import Op, Stream
from archzoo.layers import Head, Heads, RMSNorm, Sharding

EPS = 1e-6


class L2Norm(RMSNorm):
    """Scales to length one. That is an RMS norm with a constant weight, so it fuses as one."""

    def __init__(self, size: int) -> None:
        super().__init__(size, EPS / max(size, 1))
        del self.weight
        self.register_buffer("weight", torch.full((size,), size**-0.5), persistent=False)


class Scale(Op):
    """`then(x * (factor * scale) ** power)`"""

    def __init__(
        self,
        heads: Heads,
        factor: float,
        power: int = 1,
        then: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.empty(heads.width))
        self.factor, self.power, self.then = factor, power, then
        self.sharding = Sharding(inputs=[[heads]], output=[heads], parameters={"scale": heads})

    def reference(self, *tensors: Tensor) -> Tensor:
        y: Tensor = tensors[0] * (self.factor * self.scale.float()) ** self.power
        return y if self.then is None else self.then(y)


class MoveTowards(Op):
    """From the stream towards a branch's output, by `abs(factor * rate)` of the way."""

    def __init__(self, size: int, factor: float) -> None:
        super().__init__()
        self.rate, self.factor = nn.Parameter(torch.empty(size)), factor

    def reference(self, *tensors: Tensor) -> Tensor:
        h, branch = tensors
        return h + (self.factor * self.rate.float()).abs() * (branch - h)


class ScaledHead(Head):
    """Each logit is multiplied by its own `logit_scale`."""

    def __init__(self, hidden: int, vocab: int, tied: bool, scale: float) -> None:
        super().__init__(hidden, vocab, tied=tied, scale=scale)
        self.logit_scale = nn.Parameter(torch.empty(vocab))

    def forward(self, x: Stream) -> Tensor:
        return super().forward(x).mul_(self.logit_scale)

"""Qwen4's gated residual streams: how a sub-layer reads them, and how it adds to them."""

import torch
from torch import Tensor, nn

from archzoo import Module, Op, Stream
from archzoo.layers import Activation, ColumnLinear, Heads


def whole(inputs: int, outputs: int, act: Activation | None = None) -> ColumnLinear:
    """A projection that every TP rank runs in full, which is cheaper than to gather it."""
    return ColumnLinear(inputs, outputs, act=act, heads=[Heads(1, outputs)])


class StreamNorm(Op):
    """RMSNorm of each stream by itself, with a gain of `1 + weight`."""

    def __init__(self, streams: int, hidden: int, eps: float) -> None:
        super().__init__()
        self.hidden, self.eps = hidden, eps
        self.weight = nn.Parameter(torch.empty(streams * hidden))

    def reference(self, *tensors: Tensor) -> Tensor:
        x = tensors[0].float().unflatten(1, (-1, self.hidden))
        y: Tensor = x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        return (y.flatten(1) * (self.weight.float() + 1)).to(tensors[0].dtype)

    def kernel(self, x: Tensor) -> Tensor:
        from archzoo_qwen4 import kernels  # Triton may be absent

        return kernels.stream_norm(x, self.weight, self.hidden, self.eps)


class GatedMean(Op):
    """The streams' mean, with each value times `sigmoid(gate / streams)`."""

    def __init__(self, streams: int) -> None:
        super().__init__()
        self.streams = streams

    def reference(self, *tensors: Tensor) -> Tensor:
        x, gates = tensors
        gated = (x.float() * (gates.float() / self.streams).sigmoid()).chunk(self.streams, 1)
        return (sum(gated[1:], gated[0]) / self.streams).to(x.dtype)

    def kernel(self, x: Tensor, gates: Tensor) -> Tensor:
        from archzoo_qwen4 import kernels

        return kernels.gated_mean(x, gates, self.streams)


class GatedAdd(Op):
    """Adds a branch to each stream, times `2 * sigmoid(that stream's gate / streams)`."""

    def reference(self, *tensors: Tensor) -> Tensor:
        h, branch, gates = (tensor.float() for tensor in tensors)
        shares = 2 * (gates / gates.shape[1]).sigmoid()
        return (h + (shares[..., None] * branch[:, None]).flatten(1)).to(tensors[0].dtype)

    def kernel(self, h: Tensor, branch: Tensor, gates: Tensor) -> Tensor:
        from archzoo_qwen4 import kernels

        return kernels.gated_add(h, branch, gates)


class Reader(Module):
    """From the streams to one, through gates of low rank."""

    def __init__(self, streams: int, hidden: int, rank: int, eps: float) -> None:
        super().__init__()
        self.norm = StreamNorm(streams, hidden, eps)
        # This is `streams * silu(x / streams)`. `GatedMean` takes the factor out again.
        self.down = whole(streams * hidden, rank, Activation("silu", alpha=1 / streams))
        self.up, self.mean = whole(rank, streams * hidden), GatedMean(streams)

    def forward(self, h: Stream) -> Stream:
        return self.read(self.norm(h))

    def read(self, normed: Stream) -> Stream:
        return self.mean(normed, self.up(self.down(normed)))


class GatedResidual(Reader):
    def __init__(self, streams: int, hidden: int, rank: int, eps: float) -> None:
        super().__init__(streams, hidden, rank, eps)
        self.inject, self.add = whole(streams * hidden, streams), GatedAdd()

    def around(self, sublayer: Module, h: Stream) -> Stream:
        normed = self.norm(h)
        return self.add(h, sublayer(self.read(normed)), self.inject(normed))

"""Manifold-constrained hyper-connections (mHC): how sub-layers read and write several streams."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from archzoo import Op, Stream


class HyperRead(Op):
    """A mix of the streams, weighted by gates that they set themselves: [tokens, hidden].

    With `rounds` of Sinkhorn's normalisation, two more parts follow for `HyperWrite`: a gate for
    each stream, and a doubly stochastic matrix that mixes them. With a `magnitude` instead, only
    the gates follow, each from `eps` to `magnitude + eps`, and the streams are not mixed.
    """

    keep_fp32 = ("fn", "base", "scale")

    def __init__(
        self,
        hidden: int,
        streams: int,
        norm_eps: float,
        eps: float,
        rounds: int = 0,
        magnitude: float | None = None,
    ) -> None:
        super().__init__()
        self.streams, self.norm_eps, self.eps, self.rounds = streams, norm_eps, eps, rounds
        self.magnitude, parts = magnitude, 3 if rounds else 1 if magnitude is None else 2
        gates = streams * (2 + streams if rounds else parts)
        self.fn = nn.Parameter(torch.empty(gates, streams * hidden))
        self.base = nn.Parameter(torch.empty(gates))
        self.scale = nn.Parameter(torch.empty(parts))

    def reference(self, *tensors: Tensor) -> Tensor:
        h, n = tensors[0].float(), self.streams
        gates = F.linear(h * (h.square().mean(-1, keepdim=True) + self.norm_eps).rsqrt(), self.fn)
        read = (gates[:, :n] * self.scale[0] + self.base[:n]).sigmoid() + self.eps
        x: Tensor = (h.unflatten(1, (n, -1)).mT * read[:, None]).sum(-1)
        if len(self.scale) == 1:
            return x
        write = (gates[:, n : 2 * n] * self.scale[1] + self.base[n : 2 * n]).sigmoid()
        if self.magnitude is not None and not self.rounds:
            return torch.cat([x, write * self.magnitude + self.eps], 1)
        mix = (gates[:, 2 * n :] * self.scale[2] + self.base[2 * n :]).unflatten(1, (n, n))
        mix = mix.softmax(-1) + self.eps
        for step in range(2 * self.rounds - 1):  # columns first, and last
            mix = mix / (mix.sum(1 + step % 2, keepdim=True) + self.eps)
        return torch.cat([x, 2 * write, mix.flatten(1)], 1)

    def kernel(self, h: Tensor) -> Tensor:
        from archzoo_deepseek.kernels import hyper  # a machine without a GPU may lack Triton

        rule = self.streams, self.norm_eps, self.eps, self.rounds, self.magnitude
        return hyper.read(h, self.fn, self.base, self.scale, *rule)


class HyperWrite(Op):
    """From the streams, a sub-layer's output and what `HyperRead` gave, to the new streams."""

    def reference(self, *tensors: Tensor) -> Tensor:
        h, y, gates = (tensor.float() for tensor in tensors)
        hidden, n = y.shape[1], h.shape[1] // y.shape[1]
        write, mix = gates[:, hidden : hidden + n], gates[:, hidden + n :]
        streams = h.reshape(-1, n, hidden)
        if mix.shape[1]:
            streams = mix.unflatten(1, (n, n)).mT @ streams
        return (streams + write[..., None] * y[:, None]).flatten(1)

    def kernel(self, h: Tensor, y: Tensor, gates: Tensor) -> Tensor:
        from archzoo_deepseek.kernels import hyper

        return hyper.write(h, y, gates)


def connect(
    h: Stream, read: HyperRead, write: HyperWrite, sublayer: Callable[[Stream], Stream]
) -> Stream:
    """What stands in for `h + sublayer(h)`."""
    gates = read(h)
    y = sublayer(h.like(gates.tensor()[:, : h.shape[1] // read.streams]))
    return write(h, y, gates)

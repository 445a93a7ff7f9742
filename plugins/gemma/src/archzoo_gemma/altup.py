"""AltUp: several residual streams, of which a block computes the first and predicts the rest."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from archzoo import Module, Stream
from archzoo.layers import ColumnLinear, RMSNorm


def _rms(x: Tensor) -> Tensor:
    return x.float().square().mean(-1, keepdim=True).sqrt()


class Projections(Module):
    """Projects each stream but the first, and gives it the first one's magnitude."""

    def __init__(self, hidden: int, streams: int) -> None:
        super().__init__()
        self.each = nn.ModuleList(ColumnLinear(hidden, hidden) for _ in range(streams - 1))

    def project(self, h: Stream) -> Tensor:
        """Fp32 [tokens, streams, hidden]."""
        first, *others = h.tensor().chunk(len(self.each) + 1, 1)
        projected = (
            linear(h.like(x)).tensor() for linear, x in zip(self.each, others, strict=True)
        )
        scaled = (y * (_rms(first) / _rms(y).clamp(min=1e-5**0.5)) for y in projected)
        return torch.stack([first.float(), *scaled], 1)


class Spread(Projections):
    def forward(self, h: Stream) -> Stream:
        return h.like(self.project(h).flatten(1))


class Average(Projections):
    def forward(self, h: Stream) -> Stream:
        return h.like(self.project(h).mean(1))


class AltUp(Module):
    def __init__(self, hidden: int, streams: int, eps: float) -> None:
        super().__init__()
        self.router_norm = RMSNorm(hidden, eps)
        self.router = nn.Parameter(torch.empty(streams, hidden))
        self.prediction = nn.Parameter(torch.empty(streams**2, streams))
        self.correction = nn.Parameter(torch.empty(streams, streams))
        self.output_scale = nn.Parameter(torch.empty(hidden))

    def predict(self, h: Stream) -> Tensor:
        """Fp32 [tokens, streams, hidden]."""
        streams = h.tensor().unflatten(1, self.router.shape)
        mix = self._coefficients(h.like(streams[:, 0]), self.prediction)
        predicted: Tensor = streams + mix.unflatten(1, self.correction.shape) @ streams.float()
        return predicted

    def correct(self, predicted: Tensor, computed: Stream) -> Tensor:
        shares = self._coefficients(computed, self.correction) + 1
        return predicted + shares[..., None] * (computed.tensor() - predicted[:, 0])[:, None]

    def _coefficients(self, x: Stream, weight: Tensor) -> Tensor:
        logits = F.linear(self.router_norm(x).tensor().float(), self.router.float()) / x.shape[1]
        return F.linear(logits.tanh(), weight.float())

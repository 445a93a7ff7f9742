"""Sinusoidal positions, for any family that has them."""

import torch
from torch import Tensor

from archzoo import Module, Stream, Unsupported


class Sinusoids(Module):
    """Adds the sines, then the cosines, of `(position + offset) * 10000 ** (-i / steps)`."""

    frequencies: Tensor

    def __init__(self, hidden: int, steps: int, offset: int = 0) -> None:
        super().__init__()
        if hidden % 2 or steps < 1:
            raise Unsupported(f"sinusoidal positions cannot fill a hidden size of {hidden}")
        self.offset = offset
        frequencies = 10000 ** -(torch.arange(hidden // 2, dtype=torch.float64) / steps)
        self.register_buffer("frequencies", frequencies.float(), persistent=False)

    def forward(self, h: Stream) -> Stream:
        angles = (h.positions[:, None] + self.offset) * self.frequencies
        return h + h.like(torch.cat([angles.sin(), angles.cos()], 1))

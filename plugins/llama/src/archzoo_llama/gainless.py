"""Norms without parameters. Their weight is a constant of ones, so they fuse as the others do."""

import torch

from archzoo import Module
from archzoo.layers import LayerNorm, RMSNorm


def _fix_weight(norm: Module) -> None:
    ones = torch.ones(norm.get_parameter("weight").shape)
    del norm.weight
    norm.register_buffer("weight", ones, persistent=False)


class GainlessRMSNorm(RMSNorm):
    def __init__(self, size: int, eps: float, *, offset: float = 0.0) -> None:
        super().__init__(size, eps, offset=offset)
        _fix_weight(self)


class GainlessLayerNorm(LayerNorm):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__(size, eps, bias=False)
        _fix_weight(self)
